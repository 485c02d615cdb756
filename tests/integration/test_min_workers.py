"""Under min_workers, a job goes on without the workers that it loses, and takes them back."""

import csv
import json
import re
import signal
from contextlib import suppress
from functools import partial

import pytest
from commands import EXAMPLES, ROOT, succeed
from elastic_jobs import Nodes, free_ports
from marks import needs_fsdp2, slow


@pytest.fixture
def nodes(python_with_frameworks, tmp_path):
    return partial(Nodes, python_with_frameworks, tmp_path)


def newest_save(folder):
    times = [0]
    for each in (folder / "saved").glob("[!.]*"):
        with suppress(FileNotFoundError):
            times.append(each.stat().st_mtime_ns)
    return max(times)


@pytest.mark.parametrize(
    ("front", "method", "options"),
    [
        ("trainer", "demo", {}),
        ("accelerate", "mtdao", {}),
        slow(("transformers", "demo", {})),
        slow(("ddp", "demo", {"optimizer": "RMSprop", "dtype": "bfloat16"})),
        slow(("trainer", "mtdao", {"rank_files": True, "sync_every": 4, "overlap": True, "data": "stream"})),
        slow(("accelerate", "demo", {"overlap": True})),
        slow(("transformers", "mtdao", {})),
        slow(("fabric", "demo", {"optimizer": "SGD", "rank_files": True})),
        slow(("fabric", "mtdao", {"optimizer": "RMSprop", "wire": "compressed", "sync_every": 4})),
        slow(("ddp", "mtdao", {"data": "stream"})),
        slow(("trainer", "demo", {"data": "workers"})),
        # Lightning cannot load torchao's state, whatever the strategy.
        slow(("accelerate", "demo", {"optimizer": "AdamW8bit", "width": 128})),
    ],
)
def test_rank_0_dies_in_a_save_and_comes_back(nodes, tmp_path, front, method, options):
    with nodes(front, method, report="report", **options) as job:
        job.train(0, 1, 2)
        job.kill_in("step" if front == "ddp" else "save", 0)
        job.train(1, 2, steps=3)
        assert "Rank 0 has left the job" in job.output(1)
        saved_at = newest_save(tmp_path)
        job.wait_until(lambda: newest_save(tmp_path) > saved_at, [1, 2])
        job.start(0)
        job.train(0, 1, 2)
        assert "Rank 0 has joined the job" in job.output(2)
        job.kill_in("step" if front == "ddp" else "validation", 2)
        job.finish(0, 1)
    report = json.loads((tmp_path / "report.json").read_text())
    changes = [(each["worker"], each["change"], each["workers"]) for each in report["events"]]
    assert changes == [(0, "left", 2), (0, "joined", 3), (2, "left", 2)]
    assert report["totals"]["steps"] == job.step(0)
    assert "Rank 2 left, as its process has ended" in job.output(0)
    assert "Rank 2 left, as its process has ended" in (tmp_path / "report.html").read_text()


def test_a_frozen_rank_0_is_dropped_and_writes_nothing_when_it_wakes(nodes, tmp_path):
    with nodes("trainer", "demo", drop_after=5) as job:
        job.train(0, 1, 2)
        job.send(0, signal.SIGSTOP)
        job.train(1, 2)
        job.finish(1, 2)
        files, output = {each: each.stat().st_mtime_ns for each in tmp_path.rglob("*") if each.is_file()}, job.output(0)
        job.send(0, signal.SIGCONT)
        assert job.ended(0) == 1
        assert job.output(0).removeprefix(output).count("step") <= 1
        assert "goes on without this rank, as it was not heard from for 5 s" in job.output(0)
        changed = {
            each for each in tmp_path.rglob("*") if each.is_file() and each.stat().st_mtime_ns != files.get(each)
        }
        assert changed == {job.logs[0]}
        logged = (whole_numbers_in(path, "step") for path in tmp_path.glob("logs/**/metrics*.csv"))
        assert {0, job.step(1) - 1} <= set().union(*logged)


def whole_numbers_in(path, name):
    with path.open() as file:
        return {int(row[name]) for row in csv.DictReader(file)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options"),
    [("demo", {"overlap": True, "topk": 64}), ("mtdao", {"wire": "compressed", "sync_every": 2})],
)
def test_the_tiles_owners_follow_the_workers(nodes, method, options):
    with nodes("ddp", method, nodes=4, exchange="two_hops", width=200, **options) as job:
        job.train(0, 1, 2, 3)
        job.send(1, signal.SIGKILL)
        job.train(0, 2, 3)
        job.start(1)
        job.train(0, 1, 2, 3)
        job.finish(0, 1, 2, 3)
    if method == "demo":  # whose packets it has replayed, so that 176 kB of weights need not be sent again
        assert float(re.findall(r"waited for the last ([\d.]+) kB", job.output(1))[0]) < 50


@pytest.mark.slow
@pytest.mark.parametrize(
    ("front", "method", "options"),
    [
        ("fabric", "demo", {}),
        ("trainer", "mtdao", {}),
        pytest.param("trainer", "demo", {"shard": "Linear"}, marks=needs_fsdp2),
        pytest.param("accelerate", "mtdao", {"shard": "Linear"}, marks=needs_fsdp2),
    ],
)
def test_a_node_of_two_ranks_leaves_and_joins_as_one(nodes, front, method, options):
    with nodes(front, method, nodes=2, per_node=2, min_workers=1, **options) as job:
        job.train(0, 1, 2, 3)
        job.send(1, signal.SIGKILL)
        assert job.ended(0) == 1
        job.train(2, 3)
        job.start(0)
        job.train(0, 1, 2, 3)
        job.finish(0, 1, 2, 3)


@pytest.mark.parametrize(
    ("method", "options"), [("mtdao", {"optimizer": "RMSprop"}), slow(("demo", {"optimizer": "SGD"}))]
)
def test_too_few_wait_and_only_a_process_of_the_same_job_is_let_in(nodes, method, options):
    with nodes("accelerate", method, nodes=2, **options) as job:
        job.train(0, 1)
        job.send(1, signal.SIGTERM)
        job.wait_until(lambda: "They wait for more" in job.output(0), [0])
        assert "as it has received SIGTERM" in job.output(0)
        waiting_at = job.step(0)
        for change, difference in (
            ({"gain": 2.0}, "gain is None in the job but 2.0 on rank 1"),
            ({"width": 40}, "layers.0.weight of model 0 is [80, 16] torch.float32 in the job but [40, 16]"),
        ):
            job.start(1, **change)
            assert job.ended(1) == 1
            assert difference in job.output(1)
        assert job.step(0) == waiting_at
        job.start(1)
        job.train(0, 1)
        job.finish(0, 1)


@pytest.mark.parametrize("front", ["trainer", slow("accelerate"), slow("transformers")])
def test_too_few_save_a_whole_checkpoint_and_stop(nodes, tmp_path, front):
    with nodes(front, "demo", min_workers=3, timeout=12) as job:
        job.train(0, 1, 2)
        job.send(0, signal.SIGKILL)
        for rank in (1, 2):
            assert job.ended(rank) == 1
            assert "Only 2 worker(s) are left, and min_workers is 3. No more have joined" in job.output(rank)
            assert "rank 0, as its process has ended. Rank 1 has saved a whole checkpoint" in job.output(rank)
        last = job.step(1)
        (tmp_path / "resume").touch()
        for node in range(3):
            job.start(node)
        job.train(0, 1, 2)
        job.finish(0, 1, 2)
        assert f"step {last + 1} " in job.output(0)
        assert f"step {last} " not in job.output(0)
        assert "partial" not in job.output(0)


def test_a_trainer_that_gets_sigterm_leaves_unless_too_few_would_remain(nodes):
    with nodes("trainer", "mtdao") as job:
        job.train(0, 1, 2)
        job.send(0, signal.SIGTERM)
        job.ended(0)
        job.train(1, 2)
        job.send(2, signal.SIGTERM)
        job.ended(1), job.ended(2)
        assert f"all ranks stop after step {job.step(2)}" in job.output(1)


@pytest.mark.parametrize("launcher", [slow("torchrun"), slow("accelerate")])
def test_the_launcher_of_node_0_is_killed_and_run_again(warm_python, tmp_path, launcher):
    class Launched(Nodes):
        def start(self, node):
            flags = f"torch.distributed.run --nnodes 3 --node-rank {node} --master-addr 127.0.0.1 --master-port"
            if launcher == "accelerate":
                (tmp_path / "demo.yaml").write_text("demo_config:\n  min_workers: 2\n  timeout: 100\n")
                flags = "accelerate.commands.launch --config demo.yaml --num_machines 3 --num_processes 3"
                flags += f" --machine_rank {node} --main_process_ip 127.0.0.1 --main_process_port"
            self.launch(node, ("-m", *flags.split(), self.port, *self.script()))

    with Launched(warm_python, tmp_path, "ddp" if launcher == "torchrun" else "accelerate", "demo") as job:
        job.train(0, 1, 2)
        for node in (0, 2):
            job.send(node, signal.SIGKILL)
            job.train(*{0, 1, 2} - {node})
            job.start(node)
            job.train(0, 1, 2)
        job.send(1, signal.SIGKILL)
        job.finish(0, 2)


def test_a_job_survives_each_fault_of_its_network(namespaces, python_with_frameworks):
    soak = ROOT / "benchmarks" / "min_workers.py", "soak", "--events", 11, "--most-nodes", 4, "--drop-after", 3
    output = succeed(python_with_frameworks, *soak)
    assert all(map(int, re.findall(r"^\| [A-Z][a-z ]+ \| (\d+) \|", output, re.MULTILINE))), output
    assert "0 hangs, 0 needless ends, 0 lost steps, 0 unequal weights, 0 bad checkpoints" in output


@pytest.mark.slow
def test_the_example_kills_a_node_and_brings_it_back(python_with_frameworks):
    flags = "--steps", 150, "--kill-at", 10, "--port", free_ports(4)
    output = succeed(python_with_frameworks, EXAMPLES / "lose_a_node.py", *flags)
    assert "step 20: 2 workers" in output
    assert "step 150: 3 workers" in output
    first, *others = re.findall(r"checksum is (\w+)", output)
    assert others == [first] * 2
