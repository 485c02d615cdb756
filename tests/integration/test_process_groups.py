"""What is assumed of torch's process groups."""

import os
import resource
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import InitProcessGroupKwargs
from fronts import Run, accelerator, become_nodes, on_nodes
from marks import mostly_slow, needs_fsdp2
from ranks import collectives, free_port, identical, rank
from toys import adamw, network

from lightning_demo.distributed import context, open_files, topology
from lightning_demo.distributed.communicator import Communicator, backends_of
from lightning_demo.options.job import JobOptions
from lightning_demo.torch_patches import timeout_of


def print_timeouts(options, seconds_in_script):
    become_nodes(2)
    handlers = [InitProcessGroupKwargs(backend="gloo", timeout=timedelta(seconds=seconds_in_script))]
    host, model = accelerator("demo", options, kwargs_handlers=handlers), network()
    host.prepare(model, adamw(model.parameters()))
    groups = dist.distributed_c10d._world.pg_map
    print("timeouts:", [timeout_of(group).total_seconds() for group in groups])
    host.end_training()


@needs_fsdp2
@pytest.mark.parametrize(
    ("options", "in_script", "seconds"), mostly_slow([({"timeout": 7200}, 600, 7200.0), ({}, 5000, 5000.0)], every=2)
)
def test_a_sharded_job_has_four_groups_and_all_get_the_timeout(processes, options, in_script, seconds):
    output = processes.run(print_timeouts, {"shard": True, **options}, in_script, size=4)[0].output
    assert f"timeouts: {[seconds] * 4}" in output  # the default one, ours for all ranks, the node and across nodes


def wait_in_the_scripts_own_collective():
    host = accelerator("demo", {"timeout": 4})
    time.sleep(600) if rank() else host.reduce(torch.zeros(1))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch cannot change the timeout of a gloo group")
def test_the_timeout_ends_a_collective_of_the_script(processes):
    assert "4000ms" in processes.run(wait_in_the_scripts_own_collective, frozen=[1])[0].output


def gather_without_naming_a_backend():
    dist.init_process_group()
    print(backends_of(None)["cpu"], Communicator().all_gather_object(rank()))
    dist.destroy_process_group()


def test_a_group_that_was_made_without_naming_a_backend(processes):
    assert "gloo [0, 1]" in processes.run(gather_without_naming_a_backend)[0].output


def sweep(ports):
    """tests/distributed/test_cuda.py has it under NCCL, where torch's split_group would crash in the second trial."""
    finals = []
    for port in ports:
        os.environ["MASTER_PORT"] = str(port)
        dist.init_process_group("gloo")
        finals.append(Run("accelerate", "demo", steps=3)()["final"])
        dist.destroy_process_group()
    assert identical(*finals)


def test_each_trial_of_a_sweep_may_make_a_default_group_of_its_own(processes):
    ended = processes.run(sweep, [free_port(), free_port()])
    assert [each.status for each in ended.values()] == [0, 0], ended


def open_sockets():
    links = (os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd"))
    return sum("socket:" in link for link in links)


def join_with_few_files():
    dist.init_process_group("gloo")
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1024))
    dist.barrier()
    before = open_sockets()
    topology.Topology.form(2)
    dist.barrier()
    assert open_sockets() - before == open_files.sockets_of_groups(["gloo"], 2, 2) + 3  # each group also listens
    assert open_files.raise_limit() > 900
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 100 if rank() == 2 else 1024))
    with pytest.raises(RuntimeError, match=r"Rank 2 may open only \d\d more files.*ulimit -Hn"):
        context.join(rank() % 2, JobOptions(), {})
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == (100 if rank() == 2 else 1024)
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_limit_on_open_files_is_raised_and_all_ranks_hear_of_one_that_has_too_few(processes):
    ended = processes.run(join_with_few_files, size=4)
    assert [each.status for each in ended.values()] == [0] * 4, ended


@pytest.mark.parametrize(("variables", "sockets"), [((), 126), (("4", "4"), 2142), (("many", "4"), 126)])
def test_nccls_sockets_follow_its_settings(monkeypatch, variables, sockets):
    for name, value in zip(("NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD"), variables, strict=False):
        monkeypatch.setenv(name, value)
    assert open_files.sockets_of_groups(["nccl"], 64, 8) == sockets


@pytest.mark.parametrize(
    ("workers", "given", "added"),
    [(16, {}, {}), (17, {}, {"NCCL_SOCKET_NTHREADS": "0"}), (64, {"NCCL_NSOCKS_PERTHREAD": "2"}, {})],
)
def test_nccl_opens_one_socket_a_connection_in_a_large_job_unless_the_user_chose(monkeypatch, workers, given, added):
    monkeypatch.setattr(os, "environ", dict(given))
    open_files.limit_nccl_sockets(workers)
    assert os.environ == given | added


def act_as_torchrun():
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 2048))
    for ranks, expected in ((16, 1024), (512, 2048)):
        if not os.fork():
            open_files.make_room_in_launcher(ranks)
            os._exit(0)
        os.wait()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_launcher_that_holds_the_store_of_a_large_job_gets_room_for_our_connections(processes):
    status, output = processes.run(act_as_torchrun, size=1)[0]
    assert status == 0, output


class Recording(Run):
    def __call__(self):
        with collectives("c10d::") as order:
            result = super().__call__()
        return {**result, "order": order}


@pytest.mark.parametrize("method", ["demo", "mtdao"])
def test_under_overlap_all_ranks_start_the_collectives_of_all_groups_in_one_order(ranks, method):
    first, *others = (each["order"] for each in ranks(4).run(on_nodes, Recording("fabric", method, {"overlap": True})))
    assert {"allreduce_", "allgather_"} <= set(first)
    assert others == [first] * 3
