import copy
import io

import pytest
import torch
from commands import DATA
from ranks import identical, rank, snapshot
from reference_demo import basis
from torch import nn
from toys import loss_of, network, noise, take_steps

from lightning_demo.distributed import communicator
from lightning_demo.job.takeover import take_over
from lightning_demo.methods.demo.moments import to_tiles
from lightning_demo.optim import DeMo
from lightning_demo.options import DeMoOptions

VERSION_1 = DATA / "checkpoint_v1.pt"


def build(weights=None, dtype=torch.float32, **options):
    weights = weights or [noise(20, 13, seed=0), noise(11, seed=1), noise(4, 3, 3, 3, seed=2)]
    params = [nn.Parameter(weight.clone().to(dtype)) for weight in weights]
    return params, DeMo(params, lr=0.01, weight_decay=0.1, **{"topk": 6, "chunk": 8, **options})


def save_after_three_steps(consolidate=True, **options):
    """The file that this rank would write, and the weights three steps later."""
    params, optimizer = build(**options)
    take_steps(optimizer, 3)
    if consolidate:
        whole, communicator._GATHER_CHUNK_BYTES = communicator._GATHER_CHUNK_BYTES, 1000  # several rounds
        optimizer.consolidate_state_dict()
        communicator._GATHER_CHUNK_BYTES = whole
    file = io.BytesIO()
    torch.save({"weights": snapshot(params), "optimizer": optimizer.state_dict()}, file)
    take_steps(optimizer, 3, first=3)
    return file.getvalue(), snapshot(params)


def read(data):
    return torch.load(io.BytesIO(data), weights_only=True)


def resume(saved, warns=None, **options):
    params, optimizer = build(saved["weights"], **options)
    if warns and rank() in warns:
        with pytest.warns(UserWarning, match=warns[rank()]):
            optimizer.load_state_dict(saved["optimizer"])
    else:
        optimizer.load_state_dict(saved["optimizer"])
    momentum = optimizer.state[params[0]]["momentum"].clone()
    take_steps(optimizer, 3, first=3)
    return snapshot(params), momentum


@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.bfloat16}, {"transform": "random"}, {"update": "muon"}, {"preset": "paper"}]
)
def test_resume_is_bit_exact(ranks, options):
    data, expected = ranks(3).run(save_after_three_steps, **options)[0]
    assert sorted(read(data)["optimizer"]["demo"]["workers"]) == [0, 1, 2]
    weights, momenta = zip(*ranks(3).run(resume, read(data), **options), strict=True)
    assert identical(expected, *weights)
    assert not torch.equal(momenta[0], momenta[1])


def test_missing_worker_warns_and_trains_on(ranks):
    data, _ = ranks(2).run(save_after_three_steps, consolidate=False)[0]
    weights, momenta = zip(*ranks(2).run(resume, read(data), {1: "no momentum for rank 1"}), strict=True)
    assert identical(*weights)
    assert momenta[0].any()
    assert torch.equal(*momenta)


@pytest.mark.parametrize("workers", [1, 3])
def test_another_world_size_keeps_the_mean_momentum(ranks, workers):
    saved = read(ranks(2).run(save_after_three_steps)[0][0])
    both = [worker[0]["tiles"][0]["momentum"] for worker in saved["optimizer"]["demo"]["workers"].values()]
    for _, momentum in ranks(workers).run(resume, saved, dict.fromkeys(range(3), "comes from 2 workers")):
        torch.testing.assert_close(momentum, sum(both) / 2)


def test_tiles_may_come_in_several_runs():
    data, expected = save_after_three_steps()
    saved = read(data)
    entry = saved["optimizer"]["demo"]["workers"][0][0]
    whole = entry["tiles"][0]
    entry["tiles"] = {at.start: {name: whole[name][at] for name in whole} for at in (slice(2, None), slice(0, 2))}
    assert identical(resume(saved)[0], expected)
    del entry["tiles"][2]
    with pytest.raises(ValueError, match="incomplete"):
        resume(saved)


@pytest.mark.parametrize(
    ("options", "version", "message"),
    [
        ({"chunk": 4}, 3, "only makes sense with chunk=8, but this run has chunk=4"),
        ({"transform": "dct"}, 3, "transform='identity'"),
        ({"update": "sign"}, 3, "update='adam'"),
        ({"weights": [torch.zeros(13, 20), torch.zeros(11), torch.zeros(4, 3, 3, 3)]}, 3, r"Parameter 0 is \[20, 13\]"),
        ({}, 4, "format version 4"),
    ],
)
def test_refused_checkpoint_leaves_the_optimizer_whole(options, version, message):
    saved = read(save_after_three_steps()[0])["optimizer"]
    saved["demo"]["version"] = version
    params, optimizer = build(**options)
    take_steps(optimizer, 1)
    twin = copy.deepcopy(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    for each in (optimizer, twin):
        take_steps(each, 1, first=1)
    assert identical(params, twin.param_groups[0]["params"])


def test_topk_may_change_on_resume():
    saved = read(save_after_three_steps()[0])
    assert torch.equal(resume(saved, topk=20)[1], resume(saved)[1])


def test_checkpoints_cross_between_demo_and_adamw():
    params, optimizer = build()
    adamw = torch.optim.AdamW(params, lr=0.5, betas=(0.9, 0.99))
    take_steps(adamw, 1)
    optimizer.load_state_dict(copy.deepcopy(adamw.state_dict()))
    for each in (optimizer, adamw):
        take_steps(each, 3, first=1)
    expected = copy.deepcopy(adamw.state_dict()["state"])
    optimizer.param_groups[0]["lr"] /= 2
    adamw.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(adamw.state_dict()["state"], expected)
    take_steps(adamw, 1)
    assert adamw.param_groups[0]["lr"] == 0.25


def test_no_loss_spike_from_adamw_to_demo_and_back():
    model, batches = network(), iter(noise(200, 32, 20, seed=0))
    held_out = noise(512, 20, seed=1)

    def train(optimizer, steps):
        losses = []
        for _ in range(steps):
            optimizer.zero_grad()
            loss_of(model, next(batches)).backward()
            optimizer.step()
            losses.append(loss_of(model, held_out).item())
        return losses

    first, ours, last = (torch.optim.AdamW(model.parameters(), lr=1e-3) for _ in range(3))
    take_over(ours, DeMoOptions())
    before = train(first, 150)[-1]
    ours.load_state_dict(first.state_dict())
    between = train(ours, 25)
    last.load_state_dict(ours.state_dict())
    after = train(last, 25)
    for start, losses in ((before, between), (between[-1], after)):
        assert max(losses) < 1.02 * start
        assert losses[-1] < start


def test_foreign_state_of_another_shape_is_refused():
    adamw = torch.optim.AdamW(build()[0][::-1])
    take_steps(adamw, 1)
    with pytest.raises(ValueError, match=r"second moment of \[4, 3, 3, 3\] for a parameter of \[20, 13\]"):
        build()[1].load_state_dict(adamw.state_dict())


def load_version_1(transform):
    saved = torch.load(VERSION_1, weights_only=True)
    params, optimizer = build(saved["weights"], **saved["optimizer"]["demo"]["settings"] | {"transform": transform})
    optimizer.load_state_dict(saved["optimizer"])
    state = copy.deepcopy([dict(optimizer.state[param]) for param in params])
    take_steps(optimizer, 3, first=3)
    return state, snapshot(params)


@pytest.mark.parametrize("transform", ["dct", "auto"])
def test_version_1_opens_whole(ranks, transform):
    """The file is never regenerated: it stands for users' checkpoints. Its momentum lacks the learning rate."""
    saved, lengthening = torch.load(VERSION_1, weights_only=True), 1 + 0.08 * (1 - 6 / 8**2)
    states, weights = zip(*ranks(2).run(load_version_1, transform), strict=True)
    for worker, state in enumerate(states):
        for index, entry in enumerate(state):
            old = saved["optimizer"]["demo"]["workers"][worker][index]
            momentum = old["tiles"][0]["momentum"].double()
            if transform == "auto":
                momentum = basis("dct", momentum.shape[1], 0).T @ momentum @ basis("dct", momentum.shape[2], 0)
            assert entry["step"] == old["step"]
            assert torch.equal(to_tiles(entry["exp_avg_sq"], 8), old["tiles"][0]["second_moment"])
            torch.testing.assert_close(entry["momentum"], 0.01 * lengthening * momentum.float())
    assert identical(*weights)
