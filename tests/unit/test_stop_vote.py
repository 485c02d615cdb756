"""All ranks stop at the same point, whichever of them asks."""

import pytest
from simulated_ranks import SimulatedJob

from lightning_demo.distributed.stop_vote import StopVote
from lightning_demo.distributed.watchdog import JobFailed


@pytest.fixture
def job():
    return SimulatedJob(3, timeout=40)


@pytest.fixture
def votes(job):
    return [StopVote(rank) for rank in job.ranks]


def pass_points(vote, count):
    return [vote.pass_point() for _ in range(count)]


def test_without_a_request_no_rank_stops_or_waits(job, votes):
    job.sleep(1)
    assert [pass_points(vote, 3) for vote in votes] == [[""] * 3] * 3
    assert job.now == 1


@pytest.mark.parametrize("asking", [0, 1, 2])
def test_all_stop_at_the_next_point_of_the_rank_that_is_furthest(job, votes, asking):
    reasons = [pass_points(vote, count) for vote, count in zip(votes, (1, 4, 2), strict=True)]
    votes[asking].wish("SIGTERM")
    for rank in (asking, *{0, 1, 2} - {asking}):
        reasons[rank] += pass_points(votes[rank], 7 - len(reasons[rank]))
    assert reasons == [["", "", "", "", "SIGTERM", "", ""]] * 3


def test_each_reason_gets_one_round_however_often_it_was_asked_for(job, votes):
    for vote, reason in ((votes[0], "requeue"), (votes[0], "requeue"), (votes[1], "requeue"), (votes[2], "SIGTERM")):
        vote.wish(reason)
    for expected in ("requeue", "SIGTERM", ""):
        job.sleep(1)
        assert [vote.pass_point() for vote in votes] == [expected] * 3


def test_a_dead_rank_ends_the_wait_with_the_watchdogs_verdict(job, votes):
    job.kill(2)
    votes[0].wish("SIGTERM")
    with pytest.raises(JobFailed, match="Rank 2 has stopped answering"):
        votes[0].pass_point()


def test_a_rank_that_never_votes_fails_the_job_after_the_timeout(job):
    vote = StopVote(job.ranks[0])
    vote.wish("SIGTERM")
    with pytest.raises(JobFailed, match=r"asked to stop \(SIGTERM\), but not every rank answered"):
        vote.pass_point()
    assert 40 <= job.now < 43
