"""One rank fails or takes another path. Every process must end, and say why."""

import atexit
import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from fronts import METHODS, Run
from marks import mostly_slow, needs_thread_names
from ranks import identical, rank
from scenarios import Mishap, Uneven

both = pytest.mark.parametrize("method", METHODS)
SOON = {"timeout": 12}


def resumes(ranks, front, method, path, after):
    first, second = ranks(2).run(Run(front, method, steps=after + 3, path=path, resume_after=after))
    assert identical(first["final"], second["final"])
    assert len(first["history"]) == 3


@pytest.mark.each_value_once
@both
@pytest.mark.parametrize(("front", "on_rank"), [("trainer", 0), ("trainer", 1), ("accelerate", 0), ("fabric", 1)])
def test_exception_on_one_rank(processes, ranks, tmp_path, front, method, on_rank):
    path = tmp_path / "saved"
    ended = processes.run(Mishap(front, method, what="exception", on_rank=on_rank, path=path, save_after=(5,)))
    assert ended[0].status == ended[1].status == 1
    assert f'Rank {on_rank} failed with KeyError: "the user\'s own"' in ended[1 - on_rank].output
    resumes(ranks, front, method, path, after=5)
    if front == "trainer":
        saved = torch.load(tmp_path / "exception.ckpt", weights_only=True)
        assert saved["optimizer_states"][0]["demo"]["partial"]
        resumes(ranks, front, method, tmp_path / "exception.ckpt", after=saved["global_step"])


@pytest.mark.each_value_once
@pytest.mark.parametrize(
    ("front", "method", "on_rank"),
    [("trainer", "demo", 1), ("accelerate", "demo", 0), ("accelerate", "mtdao", 0), ("accelerate", "mtdao", 1)],
)
def test_rank_is_killed(processes, front, method, on_rank):
    survivor = processes.run(Mishap(front, method, what="SIGKILL", on_rank=on_rank))[1 - on_rank]
    assert survivor.status == 1
    assert ("Rank 1 has stopped answering" if on_rank else "rank 0 was killed") in survivor.output


def test_a_kill_ends_a_save_at_once_and_leaves_the_last_whole_checkpoint(processes, tmp_path):
    """The survivor waits at a barrier, where no collective can fail. The timeout is the default half hour."""
    run = Mishap("fabric", "mtdao", what="SIGKILL", path=tmp_path / "saved", save_after=(5, 7))
    assert "Rank 1 has stopped answering" in processes.run(run)[0].output
    assert torch.load(tmp_path / "saved", weights_only=True)["optimizer"]["demo"]["step"] == 5


@pytest.mark.parametrize(
    ("front", "method", "what", "on_rank", "message"),
    mostly_slow(
        [
            ("trainer", "mtdao", "SIGSTOP", 1, "Rank 1 has stopped answering"),
            ("accelerate", "demo", "stuck", 1, "Rank 1 is stuck after 6 steps"),
            ("trainer", "demo", "SIGSTOP", 0, "rank 0 was killed or its machine cannot be reached"),
            ("accelerate", "mtdao", "SIGSTOP", 0, "rank 0 was killed or its machine cannot be reached"),
        ],
        every=2,
    ),
)
def test_rank_that_keeps_its_sockets_open(processes, front, method, what, on_rank, message):
    run = Mishap(front, method, {"timeout": 8}, what=what, on_rank=on_rank)
    survivor = processes.run(run, frozen=[on_rank] if what == "SIGSTOP" else [])[1 - on_rank]
    assert survivor.status == 1
    assert message in survivor.output


@dataclass
class Paused(Run):
    how: str = ""

    def after_step(self, step):
        if step == 5 and self.how == "suspended":
            subprocess.Popen(["sh", "-c", f"sleep {8 + rank()}; kill -CONT {os.getpid()}"])
            os.kill(os.getpid(), signal.SIGSTOP)
        elif (step, rank()) == (5, 0):
            ctypes.PyDLL(None).sleep(9)  # which holds the GIL


@pytest.mark.parametrize(("front", "method", "how"), [("trainer", "demo", "suspended"), ("accelerate", "mtdao", "GIL")])
def test_a_pause_that_is_shorter_than_the_timeout_is_survived(processes, front, method, how):
    ended = processes.run(Paused(front, method, SOON, how=how, evaluate_every=7))
    assert [each.status for each in ended.values()] == [0, 0], ended


@both
def test_sigterm_stops_all_trainers_at_one_step_with_a_whole_checkpoint(processes, tmp_path, method):
    ended = processes.run(Mishap("trainer", method, what="SIGTERM", path=tmp_path / "unused"), size=3)
    assert [each.status for each in ended.values()] == [0, 0, 0]
    saved = torch.load(tmp_path / "exception.ckpt", weights_only=True)
    entry = saved["optimizer_states"][0]["demo"]
    assert 6 <= saved["global_step"] == entry["step"] < 2000
    assert (sorted(entry["workers"]), entry["partial"]) == ([0, 1, 2], False)


@both
def test_sigterm_under_accelerate_is_named(processes, method):
    ended = processes.run(Mishap("accelerate", method, what="SIGTERM"))
    assert (ended[0].status, ended[1].status) == (1, 128 + signal.SIGTERM)
    assert "Rank 1 received SIGTERM" in ended[0].output


@pytest.mark.parametrize(
    ("front", "method", "evaluate_every"),
    mostly_slow(
        [("trainer", "demo", None), ("trainer", "mtdao", 3), ("accelerate", "demo", 3), ("accelerate", "mtdao", None)],
        every=2,
    ),
)
def test_uneven_batches_stop_all_ranks_naming_the_counts(processes, front, method, evaluate_every):
    for ended in processes.run(Uneven(front, method, SOON, evaluate_every=evaluate_every)).values():
        assert ended.status == 1
        assert "after 7 steps" in ended.output
        assert "step 8" in ended.output
        assert "the same number of batches" in ended.output


@dataclass
class Poisoned(Run):
    steps: int = 2000

    def loss(self, model, batch, step):
        return super().loss(model, batch * (torch.nan if rank() == 1 and step >= 2 else 1), step)


@pytest.mark.parametrize(("front", "method"), [("trainer", "mtdao"), ("accelerate", "demo")])
def test_lasting_nan_stops_all_ranks(processes, front, method):
    for ended in processes.run(Poisoned(front, method)).values():
        assert ended.status == 1
        assert "gradient on rank 1 has not been finite for 10 steps in a row" in ended.output


@pytest.mark.parametrize("absent", [0, 1])
def test_node_that_never_starts(processes, absent):
    (ended,) = processes.run(Run("trainer", "demo", {"timeout": 4}), absent=[absent], per_node=1).values()
    assert ended.status == 1
    assert "The ranks did not all connect (timeout: 4 s)" in ended.output


class Exporting(Run):
    """Its script ends with no barrier."""

    def after_step(self, step):
        if step == self.steps - 1:
            if rank() == 0:
                time.sleep(1)
                torch.save(list(self.net.state_dict().values()), self.path)
            sys.exit()


def test_export_on_the_main_process_gets_the_mean_from_ranks_that_are_ending(processes, ranks, tmp_path):
    ended = processes.run(Exporting("accelerate", "mtdao", path=tmp_path / "weights.pt"))
    assert ended[0].status == ended[1].status == 0
    assert identical(torch.load(tmp_path / "weights.pt"), ranks(2).run(Run("accelerate", "mtdao"))[0]["final"])


def count_gloo_threads_around_the_exit(run):
    def threads():
        return [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")].count("pt_gloo_runloop")

    def count():
        print("gloo threads:", threads(), flush=True)

    atexit.register(count)  # the first handler runs last
    torch.distributed.init_process_group("gloo")
    while threads() < 2:  # a group has two, and each names itself when it first runs
        time.sleep(0.01)
    count()
    run()
    count()


@needs_thread_names
@pytest.mark.parametrize(
    ("front", "method", "options"), [("trainer", "demo", {"overlap": True}), ("accelerate", "mtdao", {})]
)
def test_our_gloo_threads_end_before_the_interpreter_whose_shutdown_they_could_abort(processes, front, method, options):
    for status, output in processes.run(count_gloo_threads_around_the_exit, Run(front, method, options)).values():
        before, after, at_exit = map(int, re.findall(r"gloo threads: (\d+)", output))
        assert status == 0
        assert at_exit <= before < after
