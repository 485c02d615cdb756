"""The watchdog's verdicts and their timing. tests/integration/test_failures.py has the failures of real processes."""

import faulthandler
import os
import threading
from unittest import mock

import pytest
from simulated_ranks import SimulatedJob
from torch.distributed import HashStore

from lightning_demo.distributed import watchdog
from lightning_demo.distributed.store import Store, StoreTimeoutError
from lightning_demo.distributed.stragglers import Stragglers
from lightning_demo.distributed.watchdog import JobFailed

LOST_PEER = RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer")


def test_a_long_step_is_no_failure():
    job = SimulatedJob(3, timeout=40)
    job.set_progress(steps=[5, 5, 4], collectives=[2, 2, 2])
    job.sleep(100)
    assert job.causes == ["", "", ""]


@pytest.mark.parametrize(("timeout", "limit"), [(40, 20), (1800, 300)])
def test_a_silent_rank_is_named_in_a_warning_and_may_come_back(timeout, limit, capsys):
    job = SimulatedJob(2, timeout)
    job.kill(1)
    job.sleep(limit)
    assert not capsys.readouterr().err
    job.sleep(100)
    assert capsys.readouterr().err.count(f"Rank 1 has not answered for {limit} s") == 1
    assert job.causes == ["", ""]


def test_after_sigterm_a_silent_rank_is_soon_named_on_all_others(capsys):
    job = SimulatedJob(3, timeout=1800)
    job.set_progress(steps=[7, 7, 6])
    job.kill(2)
    job.ranks[1].hurry()
    job.sleep(5)
    assert job.causes == ["", "", ""]
    job.sleep(1)
    for rank in job.ranks[:2]:
        with pytest.raises(JobFailed, match="Rank 2 has stopped answering after 6 steps"):
            rank.begin_step()
    assert capsys.readouterr().err.count("Rank 2 has stopped answering") == 2


def test_time_during_which_the_job_was_suspended_does_not_count_towards_a_wait():
    job = SimulatedJob(2, timeout=40)
    job.at(1, lambda: job.suspend(1000))
    list(job.ranks[0].poll(10))
    assert 1008 < job.now < 1011


def test_a_save_is_refused_once_the_store_is_gone():
    job = SimulatedJob(2, timeout=40)
    job.lose_store()
    with pytest.raises(JobFailed, match="rank 0 was killed"):
        job.ranks[1].check_unless_raised()


def test_a_call_to_a_frozen_store_ends_and_later_ones_end_at_once():
    store, thawed = Store("test", 0.5, HashStore()), threading.Event()
    store._store = mock.Mock(**{"add.side_effect": lambda *_: thawed.wait() and 7})
    for _ in range(20):
        with pytest.raises(StoreTimeoutError):
            store.add("key", 1)
    assert store._store.add.call_count == 1
    thawed.set()
    store.timeout = 60
    assert store.add("key", 1) == 7
    assert store._store.add.call_count == 2


def test_a_rank_that_has_exited_is_not_dead():
    job = SimulatedJob(2, timeout=40)
    job.exit(1)
    job.sleep(100)
    assert job.causes == ["", ""]


def test_a_dead_rank_is_no_failure_after_training():
    job = SimulatedJob(2, timeout=40)
    job.ranks[0].is_armed = False
    job.kill(1)
    job.sleep(100)
    assert job.causes == ["", ""]


@pytest.mark.parametrize(("timeout", "limit"), [(40, 10), (1800, 60)])
def test_a_deadlock_is_named_after_the_grace_period(timeout, limit):
    job = SimulatedJob(2, timeout)
    job.set_progress(steps=[7, 8], collectives=[3, 2])
    job.sleep(limit)
    assert job.causes == ["", ""]
    job.sleep(1)
    for cause in job.causes:
        assert "Rank 0 is waiting in a collective that the script started after 7 steps" in cause
        assert "rank 1 skipped it and went on to step 8" in cause


@pytest.mark.parametrize(
    ("is_stuck", "steps", "collectives", "fails"),
    [(True, 8, 2, True), (False, 8, 2, False), (True, 7, 2, False), (True, 8, 3, False)],
    ids=["skipped", "done without the other", "the other is behind", "a slow GPU"],
)
def test_a_deadlock_is_named_although_the_host_has_run_past_it(monkeypatch, is_stuck, steps, collectives, fails):
    monkeypatch.setattr(watchdog, "_mark_device", lambda: lambda: not is_stuck)
    job = SimulatedJob(2, timeout=40)
    job.set_progress(steps=[7, steps], collectives=[3, collectives])
    job.ranks[0].begin_step()
    job.sleep(11)
    assert [bool(cause) for cause in job.causes] == [fails] * 2
    assert not fails or "Rank 0's GPU is waiting in a collective that the script started before step 8" in job.causes[1]


def test_progress_restarts_the_grace_period():
    job = SimulatedJob(2, timeout=40)
    for step in range(8, 20):
        job.set_progress(steps=[7, step], collectives=[3, 2])
        job.sleep(9)
    assert job.causes == ["", ""]


def test_the_first_cause_is_kept(capsys):
    job = SimulatedJob(3, timeout=40)
    job.ranks[1].report(KeyError("first"))
    job.ranks[2].report(ValueError("second"))
    job.sleep(1)
    assert job.causes == ["Rank 1 failed with KeyError: 'first'"] * 3
    # Rank 1 shows its own traceback.
    assert [line.split(":")[0] for line in capsys.readouterr().err.splitlines()] == [
        "lightning-demo, rank 2",
        "lightning-demo, rank 0",
    ]


def test_a_check_before_saving_reads_the_store_and_raises_only_once():
    first, second = SimulatedJob(2, timeout=40).ranks
    second.sound("Rank 1 received SIGTERM.")
    first.check()
    with pytest.raises(JobFailed, match="SIGTERM"):
        first.check_unless_raised()
    first.check_unless_raised()


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (lambda job: job.kill(1), "Rank 1 has stopped answering after 6 steps"),
        (lambda job: job.exit(1), "Rank 1 exited after 6 steps, while rank 0 waited for it in step 7"),
        (lambda job: job.lose_store(), "rank 0 was killed"),
        (lambda job: job.at(1, lambda: job.ranks[2].report(KeyError("late"))), "Rank 2 failed with KeyError: 'late'"),
        (lambda job: None, "Rank 1 is stuck after 6 steps.*raise the `timeout` option, which is 40 s"),
        (lambda job: job.set_progress([7, 6, 7], [0, 1, 0]), "Rank 1 is waiting in a collective"),
        (lambda job: job.set_progress([7, 7, 7]), "failed .*Connection closed by peer"),
    ],
    ids=["killed", "exited", "no store", "late error", "stuck", "deadlock", "unknown"],
)
@pytest.mark.parametrize("collective", ["ours", "the script's"])
def test_a_failed_collective_is_diagnosed(collective, event, cause):
    job = SimulatedJob(3, timeout=40)
    job.set_progress(steps=[7, 6, 7])
    event(job)
    if collective == "ours":
        with pytest.raises(JobFailed, match=cause):
            job.ranks[0].wait(mock.Mock(**{"wait.side_effect": LOST_PEER}), blocks_host=True)
    else:
        job.ranks[0].report(LOST_PEER)
    with pytest.raises(JobFailed, match=cause):
        job.ranks[0].check()
    assert job.now < 3


def test_a_failure_elsewhere_ends_the_wait_for_a_collective():
    job = SimulatedJob(2, timeout=40)
    work = mock.Mock(**{"is_completed.return_value": False})
    work.wait.side_effect = lambda timeout: job.sleep(timeout.total_seconds())
    job.at(5, lambda: job.ranks[1].report(KeyError("elsewhere")))
    with pytest.raises(JobFailed, match="elsewhere"):
        job.ranks[0].wait(work, blocks_host=True)
    assert 5 < job.now < 6


@pytest.mark.parametrize(("peer_exits_at", "earliest", "latest"), [(1, 1, 1.5), (100, 4, 4.5)])
def test_a_failed_rank_keeps_the_store_up_briefly_for_the_others(monkeypatch, peer_exits_at, earliest, latest):
    forced_exit = mock.Mock()
    monkeypatch.setattr(faulthandler, "dump_traceback_later", forced_exit)
    job = SimulatedJob(2, timeout=40)
    job.ranks[0].report(KeyError())
    job.at(peer_exits_at, lambda: job.exit(1))
    job.exit(0)
    assert earliest <= job.now < latest
    assert forced_exit.call_args.kwargs["exit"]


@pytest.mark.parametrize("blocked", ["in the script", "in the teardown, behind the GPU", ""])
def test_the_thread_ends_a_process_that_does_not_act_on_a_failure(monkeypatch, blocked):
    forced_exit = mock.Mock()
    monkeypatch.setattr(os, "_exit", forced_exit)
    monkeypatch.setattr(watchdog, "_mark_device", lambda: lambda: "GPU" not in blocked)
    first, second = SimulatedJob(2, timeout=0.04).ranks
    second.report(KeyError())
    if blocked != "in the script":
        first.report(ValueError())
    first.start()
    first._thread.join()
    assert forced_exit.call_args_list == [mock.call(1)] * bool(blocked)


def test_the_straggler_is_the_rank_that_waits_least():
    job = SimulatedJob(3, timeout=40)
    first, second, third = map(Stragglers, job.ranks)
    for step in (1, 2):
        first.note_step(total_wait=0.5 * step)
        second.note_step(total_wait=0.125 * step)
    job.sleep(3)
    assert first.figures == {}
    third.note_step(total_wait=0.25)
    job.sleep(3)
    assert first.figures == {"comm/slowest_rank": 1, "comm/slowest_lag_seconds": 0.375}
    assert second.figures == third.figures == {}
