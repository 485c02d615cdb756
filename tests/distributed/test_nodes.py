"""Workers of several ranks, which share the compression."""

import math

import pytest
import torch
from conformance import STEPS, assert_matches_reference, initial_weights
from marks import mostly_slow
from node_jobs import SETTINGS, Job, reading_headers
from ranks import collectives, identical, rank, snapshot
from recording import recorded_warnings
from toys import noise

from lightning_demo.sync import checkpoint
from lightning_demo.sync.driver import driver_of


def train(ranks_per_worker, **options):
    return Job(ranks_per_worker, **options).run(STEPS)


@pytest.mark.each_value_once
@pytest.mark.parametrize(
    "options",
    [
        {"gain": 1.5},
        {"update": "muon"},
        {"update": "identity", "value_bits": 32},
        {"update": "sign", "transform": "random"},
    ],
    ids=str,
)
@pytest.mark.parametrize(("workers", "each"), [(2, 2), (1, 3)])
def test_ranks_a_worker_do_not_change_the_result(ranks, workers, each, options):
    weights = ranks(workers * each).run(train, each, **options)
    assert identical(*weights)
    torch.testing.assert_close(weights[0], ranks(workers).run(train, 1, **options)[0])
    leeway = {"atol": 1e-3, "least_trusted": 0.4} if options.get("update") == "muon" else {}
    assert_matches_reference(weights[0], {**SETTINGS, **options}, workers, **leeway)


def measure(ranks_per_worker, update):
    shapes = [(1000, 32), *[(32,), (96, 32), (32, 32)] * 3]
    job = Job(ranks_per_worker, [torch.zeros(shape) for shape in shapes], update=update)
    job.run(4)  # the next shares no second moments
    job.engine.traffic.take()
    crossing, replicate = [], job.topology.replicate
    start = replicate.start_all_gather
    replicate.start_all_gather = lambda packet: crossing.append(packet.nbytes) or start(packet)
    job.run(1)
    del replicate.start_all_gather
    held = sum(entry["momentum"].numel() for entry in job.optimizer.state.values() if "momentum" in entry)
    return {**job.engine.traffic.take(), "crossing": crossing, "held": held}


@pytest.mark.parametrize("update", ["adam", "muon"])
def test_state_divides_and_the_slow_link_carries_no_more(ranks, update):
    alone, shared = ranks(2).run(measure, 1, update)[0], ranks(4).run(measure, 2, update)
    (first,), (second,) = shared[0]["crossing"], shared[1]["crossing"]
    assert first + second < 1.02 * sum(alone["crossing"])
    assert shared[0]["held"] + shared[1]["held"] == alone["held"]
    for figures in shared:
        assert figures["held"] == pytest.approx(alone["held"] / 2, rel=0.05)
        assert figures["sent_bytes"] == figures["received_bytes"] == first + second
        assert figures["ddp_bytes"] == alone["ddp_bytes"]
        assert figures["node_bytes"] >= 2 * first
    assert alone["node_bytes"] == 0


def count_collectives():
    job = Job(2)
    job.run(4)
    with collectives() as names:
        job.run(1)
    return names


def test_a_step_is_a_flag_in_the_node_and_two_all_gathers(ranks):
    assert ranks(4).run(count_collectives) == [["all_reduce", "all_gather", "all_gather"]] * 4


def train_awkward(ranks_per_worker, shape):
    """Coupled decay reads the weights through the shares' views."""
    weights = [noise(shape[1], shape[0], *shape[2:], seed=0).transpose(0, 1), torch.ones(())]
    job = Job(ranks_per_worker, weights, torch.optim.Adam)
    assert not job.params[0].is_contiguous()
    job.run(2)
    job.params[0].data = -5 * job.params[0].data
    return job.run(2)


@pytest.mark.parametrize("shape", [(41, 23), (3, 11, 40), (9, 8)])
def test_strides_replaced_data_and_tiny_shares(ranks, shape):
    weights = ranks(3).run(train_awkward, 3, shape)
    assert identical(*weights)
    torch.testing.assert_close(weights[0], ranks(1).run(train_awkward, 1, shape)[0])


def train_one_scalar(ranks_per_worker):
    return Job(ranks_per_worker, [torch.ones(())]).run(3)


def test_a_rank_may_have_no_share(ranks):
    assert identical(ranks(2).run(train_one_scalar, 1)[0], *ranks(4).run(train_one_scalar, 2))


def thaw(ranks_per_worker, **options):
    job = Job(ranks_per_worker, **options)
    job.params[6].requires_grad_(False)
    job.run(2)
    job.params[6].requires_grad_(True)
    job.run(1)
    job.params.append(torch.nn.Parameter(noise(70, 30, seed=0)))
    job.optimizer.add_param_group({"params": job.params[-1:]})
    return job.run(2)


@pytest.mark.parametrize("overlap", [False, True])
def test_momentum_follows_the_shares_when_parameters_are_added(ranks, overlap):
    weights = ranks(4).run(thaw, 2, overlap=overlap)
    assert identical(*weights)
    torch.testing.assert_close(weights[0], ranks(2).run(thaw, 1, overlap=overlap)[0])


def meet_nan(ranks_per_worker, late):
    job = Job(ranks_per_worker)
    with reading_headers(late), recorded_warnings() as messages:
        job.backward()
        if job.topology.worker == 1:
            job.params[-1].grad.view(-1)[-1] = math.nan  # in one rank's share
        job.optimizer.step()
        weights = job.run(2)
    return weights, messages, job.optimizer.state[job.params[0]]["step"]


@pytest.mark.parametrize("late", [False, True])
def test_a_worker_sits_out_as_a_whole(ranks, late):
    weights, messages, counts = zip(*ranks(4).run(meet_nan, 2, late), strict=True)
    assert messages == (["The gradient on ranks 2 to 3 is not finite at step 0, and is left out."],) * 4
    assert counts == (3, 3, 2, 2)
    assert identical(*weights)
    torch.testing.assert_close(weights[0], ranks(2).run(meet_nan, 1, False)[0][0])


def drift(what, late, overlap):
    job = Job(2, initial_weights()[5:8], overlap=overlap)
    job.params[0].requires_grad_(what != "frozen")
    if rank() == 3 and what == "rates":
        job.optimizer.param_groups[0]["lr"] = 0.5
    elif rank() == 3:
        job.params[0].data[4, 4] += 1
    with reading_headers(late), recorded_warnings() as messages:
        return job.run(5), messages


@pytest.mark.parametrize(("late", "overlap"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("what", ["rates", "trainable", "frozen"])
def test_one_rank_of_a_worker_that_drifts_is_brought_back(ranks, what, late, overlap):
    weights, messages = zip(*ranks(4).run(drift, what, late, overlap), strict=True)
    assert identical(*weights)
    expected = "learning rates" if what == "rates" else "Parameter 0 differs between ranks 0 and 3"
    assert [[expected in message for message in each] for each in messages] == [[True]] * 4


def disagree(about, who, late, overlap):
    job = Job(2, overlap=overlap, update="muon")
    job.params[3].requires_grad_(False)
    with reading_headers(late):
        job.run(2)
        if rank() in who and about == "step":
            job.engine.steps += 1
        elif rank() in who:
            job.params[3].requires_grad_(True)
        message = "step is 2 on rank 0 but 3" if about == "step" else "trainable parameter 3 is absent on rank 0"
        with pytest.raises(RuntimeError, match=f"{message}.* on rank {who[0]}"):
            job.run(3)
    if job.engine._packets._sent:
        job.engine._packets._sent.exchange.received()


@pytest.mark.each_value_once
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(("about", "who"), [("step", [1]), ("parameters", [3]), ("parameters", [2, 3])])
def test_disagreement_is_named_on_every_rank(ranks, about, who, late, overlap):
    ranks(4).run(disagree, about, who, late, overlap)


def save(ranks_per_worker, **options):
    job = Job(ranks_per_worker, **options)
    job.run(3)
    with collectives() as names:
        saved = job.checkpoint()
    assert not names
    return saved, job.run(2)


def resume(ranks_per_worker, files, **options):
    saved = files[rank() % len(files)]
    job = Job(ranks_per_worker, saved["weights"], **options)
    with recorded_warnings() as messages:
        job.optimizer.load_state_dict(saved["optimizer"])
    return job.run(2), messages


def merged(files):
    entry = checkpoint.merge([file["optimizer"]["demo"] for file in files])
    return [{**files[0], "optimizer": {**files[0]["optimizer"], "demo": entry}}]


@pytest.mark.parametrize(
    "options", mostly_slow([{}, {"overlap": True}, {"overlap": True, "update": "muon"}], every=2), ids=str
)
def test_resumes_exactly_from_its_own_entry_or_the_merged_one(ranks, options):
    files, expected = zip(*ranks(4).run(save, 2, **options), strict=True)
    for source in (files, merged(files)):
        weights, messages = zip(*ranks(4).run(resume, 2, source, **options), strict=True)
        assert identical(expected[0], *weights)
        assert not any(messages)


@pytest.mark.parametrize("overlap", mostly_slow([False, True], every=2))
def test_checkpoints_cross_between_topologies(ranks, overlap):
    by_pairs, expected = zip(*ranks(4).run(save, 2, overlap=overlap), strict=True)
    by_singles, _ = zip(*ranks(2).run(save, 1, overlap=overlap), strict=True)

    def resumed(size, each, files, **options):
        weights, messages = zip(*ranks(size).run(resume, each, files, overlap=overlap, **options), strict=True)
        assert identical(*weights)
        return weights[0], messages[-1]

    torch.testing.assert_close(resumed(2, 1, merged(by_pairs))[0], expected[0])
    torch.testing.assert_close(resumed(4, 2, merged(by_singles))[0], expected[0])

    weights, (message,) = resumed(3, 3, merged(by_pairs))
    assert "comes from 2 workers and this run has 1" in message
    torch.testing.assert_close(weights, resumed(1, 1, merged(by_singles))[0])

    # Another topk moves the shares.
    torch.testing.assert_close(resumed(4, 2, by_pairs, topk=2)[0], resumed(2, 1, by_singles, topk=2)[0])


@pytest.mark.parametrize("overlap", [False, True])
def test_rank_0s_entry_alone_warns_and_trains_on(ranks, overlap):
    saved, _ = ranks(4).run(save, 2, overlap=overlap)[0]
    weights, messages = zip(*ranks(4).run(resume, 2, [saved], overlap=overlap), strict=True)
    assert identical(*weights)
    assert not identical(weights[0], saved["weights"])
    assert [["is partial" in message for message in each] for each in messages] == [[], [True], [True], [True]]


def load_over_unread_headers():
    job = Job(2)
    saved = job.checkpoint()
    with reading_headers(late=True), recorded_warnings() as messages:
        if rank() == 1:
            job.params[0].data += 1
        driver_of(job.engine).step(overflowed=True, scaled=True)
        for param, weight in zip(job.params, saved["weights"], strict=True):
            param.data.copy_(weight)
        job.optimizer.load_state_dict(saved["optimizer"])
        assert not job.outcome.was_skipped()
        assert not job.outcome.overflowed_elsewhere()
        job.run(STEPS)
    assert not messages
    assert identical(snapshot(job.params), train(2))


def test_a_load_leaves_no_verdict_from_before_it(ranks):
    ranks(4).run(load_over_unread_headers)
