"""What is assumed of torch's process groups."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import InitProcessGroupKwargs
from fronts import Run, accelerator, become_nodes, on_nodes
from marks import needs_fsdp2
from ranks import collectives, rank
from toys import adamw, network

from lightning_demo.distributed.communicator import Communicator, backends_of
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
@pytest.mark.parametrize(("options", "in_script", "seconds"), [({"timeout": 7200}, 600, 7200.0), ({}, 5000, 5000.0)])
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
