"""When a barrier passes, and when and why it is given up. The timeout is 40 s, so the grace period is 10 s."""

import pytest
from simulated_ranks import SimulatedJob

from lightning_demo.distributed.barrier import StoreBarrier
from lightning_demo.distributed.watchdog import JobFailed


@pytest.fixture
def job():
    job = SimulatedJob(2, timeout=40)
    job.set_progress(steps=[7, 7])
    return job


@pytest.fixture
def barriers(job):
    return [StoreBarrier(rank) for rank in job.ranks]


def test_both_ranks_pass_and_the_next_barrier_starts_empty(job, barriers):
    passed = []
    job.at(3, lambda: passed.append(barriers[1].propose("a save")))
    assert barriers[0].propose("a save")
    assert passed == [True]
    assert not barriers[0].propose("a save")


def test_a_required_barrier_waits_beyond_the_grace_period(job, barriers):
    job.at(39, lambda: barriers[1].require("validation"))
    barriers[0].require("validation")
    assert 39 <= job.now < 40
    assert job.causes == ["", ""]


@pytest.mark.parametrize(
    ("event", "reason", "seconds"),
    [
        (lambda job: job.exit(1), "rank 1 exited after 7 steps", 0),
        (lambda job: job.set_progress([7, 8]), "rank 1 has gone on to step 8", 0),
        (lambda job: job.set_progress([7, 7], [0, 1]), "rank 1 is waiting in a collective that the script started", 10),
        (lambda job: None, "did not arrive within the `timeout` of 40 s", 42),
        (lambda job: job.lose_store(), "rank 0 was killed", 0),
    ],
    ids=["exited", "ahead", "in a collective", "timeout", "no store"],
)
def test_a_required_barrier_fails_the_job_with_the_reason(job, barriers, event, reason, seconds):
    event(job)
    with pytest.raises(JobFailed, match=f"Rank 0 reached validation after 7 steps.*{reason}"):
        barriers[0].require("validation")
    assert seconds <= job.now < seconds + 1


def test_ranks_at_different_required_barriers_name_both(job, barriers):
    def reach(rank, occasion):
        with pytest.raises(JobFailed, match="Rank 1 reached the end of its epoch .* rank 0 reached validation instead"):
            barriers[rank].require(occasion)

    job.at(0, lambda: reach(1, "the end of its epoch"))
    reach(0, "validation")


def test_an_optional_barrier_yields_to_a_required_one(job, barriers):
    def save_alone_then_validate():
        assert not barriers[1].propose("a save")
        barriers[1].require("validation")

    job.at(0, save_alone_then_validate)
    barriers[0].require("validation")
    assert job.now < 1
    assert job.causes == ["", ""]


@pytest.mark.parametrize(
    ("event", "seconds"),
    [
        (lambda job: job.exit(1), 0),
        (lambda job: job.set_progress([7, 8]), 0),
        (lambda job: job.set_progress([7, 7], [0, 1]), 0),
        (lambda job: job.lose_store(), 0),
        (lambda job: None, 10),
    ],
    ids=["exited", "ahead", "in a collective", "no store", "busy"],
)
def test_an_optional_barrier_is_given_up_without_failing_the_job(job, barriers, event, seconds):
    event(job)
    assert not barriers[0].propose("a save")
    assert seconds <= job.now < seconds + 1
    assert job.causes == ["", ""]


@pytest.mark.parametrize(("ranks_per_worker", "seconds"), [(2, 0), (1, 10)])
def test_a_rank_of_the_same_worker_that_has_begun_a_sharded_pass_is_not_waited_for(job, ranks_per_worker, seconds):
    job.ranks[1].sharded_passes += 1
    assert not StoreBarrier(job.ranks[0], ranks_per_worker).propose("a save")
    assert seconds <= job.now < seconds + 1


def test_a_rank_that_is_still_catching_up_is_waited_for(job, barriers):
    job.set_progress([7, 3])
    job.at(25, lambda: job.set_progress([7, 7]))
    job.at(30, lambda: barriers[1].propose("a save"))
    assert barriers[0].propose("a save")


def test_a_dead_rank_is_not_taken_for_a_busy_one(job, barriers):
    job.kill(1)
    assert not barriers[0].propose("a save")
    assert "Rank 1 has stopped answering" in job.causes[0]


def test_a_rank_that_arrives_after_the_other_gave_up_does_not_pass(job, barriers):
    assert not barriers[0].propose("a save")
    assert not barriers[1].propose("a save")


def test_an_exiting_rank_joins_a_barrier_that_another_waits_at(job, barriers):
    def leave():
        assert barriers[1].is_wanted_before_leaving("a save")
        assert barriers[1].propose("a save")

    job.at(2, leave)
    assert barriers[0].propose("a save")


@pytest.mark.parametrize(("peer_exits_at", "seconds"), [(2, 2), (100, 10)])
def test_an_exiting_rank_waits_for_the_others_at_most_the_grace_period(job, barriers, peer_exits_at, seconds):
    job.at(peer_exits_at, lambda: job.exit(1))
    assert not barriers[0].is_wanted_before_leaving("a save")
    assert seconds <= job.now < seconds + 1
