"""DeMo as a plain optimizer."""

import copy
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from marks import slow
from ranks import collectives, identical, rank, snapshot
from recording import recorded_warnings
from torch import nn
from toys import noise, take_steps

from lightning_demo.optim import DeMo
from lightning_demo.sync.engine import engine_of


def fit_odd_parameters(dtype, update):
    params = {
        "scalar": torch.zeros(()),
        "empty": torch.zeros(0, 4),
        "prime vector": torch.zeros(131),
        "prime matrix": torch.zeros(101, 67),
        "transposed": torch.zeros(70, 20).T,
        "3-D": torch.zeros(3, 40, 30),
        "3-D, permuted": torch.zeros(30, 4, 100).permute(1, 0, 2),
        "channels-last": torch.zeros(16, 8, 3, 3).contiguous(memory_format=torch.channels_last),
        "5-D": torch.zeros(8, 4, 3, 3, 3).contiguous(memory_format=torch.channels_last_3d),
    }
    params = {name: nn.Parameter(param.to(dtype)) for name, param in params.items()}
    strides = [param.stride() for param in params.values()]
    frozen = nn.Parameter(torch.ones(9, 9, dtype=dtype), requires_grad=False)
    optimizer = DeMo([*params.values(), frozen], lr=0.1, weight_decay=0.01, topk=512, update=update)
    targets = [noise(*param.shape, seed=0) for param in params.values()]
    for _ in range(60):
        optimizer.zero_grad()
        losses = [
            (p.float() - target - rank() / 100).square() for p, target in zip(params.values(), targets, strict=True)
        ]
        sum(loss.sum() for loss in losses).backward()
        optimizer.step()
    assert frozen.eq(1).all()
    assert strides == [param.stride() for param in params.values()]
    return {name: loss.mean().item() for name, loss in zip(params, losses, strict=True) if loss.numel()}, snapshot(
        params.values()
    )


@pytest.mark.parametrize("dtype", [slow(torch.float32), torch.bfloat16, torch.float16, slow(torch.float64)])
@pytest.mark.parametrize("update", ["adam", slow("muon")])
def test_any_parameter_trains(ranks, dtype, update):
    (losses, weights), (_, others) = ranks(2).run(fit_odd_parameters, dtype, update)
    assert identical(weights, others)
    assert max(losses.values()) < 0.2, losses  # from about 1


def test_one_bit_values_carry_a_gradient_that_is_the_same_everywhere():
    param = nn.Parameter(torch.zeros(128, 128))
    optimizer = DeMo([param], lr=0.05, transform="dct")
    for _ in range(25):
        param.grad = param.detach() - 1
        optimizer.step()
    assert (param - 1).abs().max() < 0.2


def test_memory_layout_does_not_change_the_result():
    plain = nn.Parameter(noise(16, 8, 3, 3, seed=0))
    channels_last = nn.Parameter(plain.detach().contiguous(memory_format=torch.channels_last))
    for param in (plain, channels_last):
        take_steps(DeMo([param], weight_decay=0.1), 3)
    assert torch.equal(plain, channels_last)


def test_tied_weight_listed_twice_steps_once():
    once, twice = (nn.Parameter(torch.zeros(8, 8)) for _ in range(2))
    once.grad = twice.grad = noise(8, 8, seed=0)
    DeMo([once]).step()
    with pytest.warns(UserWarning, match="duplicate"):
        DeMo([twice, twice]).step()
    assert once.any()
    assert torch.equal(once, twice)


def test_sparse_gradient_is_its_dense_twin():
    tables = [nn.Embedding.from_pretrained(noise(90, 20, seed=0), freeze=False, sparse=s) for s in (True, False)]
    for table in tables:
        table(torch.tensor([3, 70, 3])).square().sum().backward()
        DeMo(table.parameters()).step()
    assert torch.equal(tables[0].weight, tables[1].weight)


def test_unsupported_parameters_are_refused():
    with pytest.raises(TypeError, match="parameter 1 is torch.complex64"):
        DeMo([nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2, dtype=torch.complex64))])
    with pytest.raises(ValueError, match="one device, but found cpu and meta"):
        DeMo([nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2, device="meta"))])


def test_optimizer_with_nothing_to_train():
    param = nn.Parameter(torch.ones(3), requires_grad=False)
    assert DeMo([param], weight_decay=0.5).step(lambda: 7) == 7
    assert param.eq(1).all()


def test_step_ignores_autocast_and_the_default_dtype():
    params = [nn.Parameter(noise(70, 70, seed=0)) for _ in range(2)]
    params[0].grad = params[1].grad = noise(70, 70, seed=1)
    DeMo(params[:1]).step()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"):
            DeMo(params[1:]).step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(*params)


def payload_ratio(shapes, **options):
    params = [nn.Parameter(torch.empty(shape, device="meta")) for shape in shapes]
    return 2 * sum(map(math.prod, shapes)) / engine_of(DeMo(params, **options))._space.plan.worker_bytes


@pytest.mark.parametrize("shape", [(4096, 4096), (50257, 768), (1009, 769), (512, 256, 3, 3), (8, 4096), (8, 512, 999)])
def test_awkward_shapes_compress_like_any_matrix(shape):
    assert payload_ratio([shape], gain=1, topk=64) >= 100  # measuring those adds 36 bytes, whatever the shapes


def test_packet_sizes_for_a_transformer():
    layer = [(2304, 768), (768, 768), (3072, 768), (768, 3072), (2304,), (3072,), *[(768,)] * 6]
    assert payload_ratio([(50257, 768), *layer * 4]) >= 100
    assert payload_ratio([(50257, 768), *layer * 4], topk=8) >= 550


@pytest.mark.parametrize(("update", "buffers"), [("adam", 2), ("sign", 1), ("identity", 1), ("muon", 1)])
def test_state_is_one_fp32_buffer_beside_adams_two_in_bf16(update, buffers):
    params = [nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16)) for shape in [(1009, 769), (769,), (64, 64)]]
    optimizer = DeMo(params, update=update)
    take_steps(optimizer, 1)
    tensors = [value for entry in optimizer.state.values() for value in entry.values() if torch.is_tensor(value)]
    held = sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())
    assert 1 <= held / (4 * buffers * sum(param.numel() for param in params)) < 1.03


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_a_copy_carries_on_alike(clone):
    optimizer = DeMo([nn.Parameter(noise(70, 30, seed=0))], transform="random")
    take_steps(optimizer, 2)
    twin = clone(optimizer)
    for each in (optimizer, twin):
        take_steps(each, 2, first=2)
    assert identical(optimizer.param_groups[0]["params"], twin.param_groups[0]["params"])


def count_collectives():
    params = [nn.Parameter(noise(n + 1, 50, seed=rank())) for n in range(40)]
    optimizer = DeMo([{"params": params[:20]}, {"params": params[20:], "lr": 0.1}])
    at_start = snapshot(params)
    take_steps(optimizer, 13)
    with collectives() as names:  # in steps at which the second moments are not shared
        take_steps(optimizer, 3, first=13)
    return names, at_start


def test_starts_from_rank_0_and_makes_one_collective_a_step(ranks):
    names, weights = zip(*ranks(3).run(count_collectives), strict=True)
    assert names == (["all_gather"] * 3,) * 3
    assert identical(*weights)


def train_in_subgroup():
    group = dist.new_group([1, 2])
    if rank() == 0:
        return None
    param = nn.Parameter(noise(20, 20, seed=rank()))
    optimizer = DeMo([param], process_group=group)
    take_steps(optimizer, 2)
    optimizer.consolidate_state_dict()
    return snapshot([param]), sorted(optimizer.state_dict()["demo"]["workers"])


def test_process_group(ranks):
    _, (first, first_holds), (second, second_holds) = ranks(3).run(train_in_subgroup)
    assert identical(first, second)
    assert (first_holds, second_holds) == ([0, 1], [1])


def change_parameters_midway():
    early, late, added = (nn.Parameter(torch.zeros(30, 30)) for _ in range(3))
    optimizer = DeMo([early, late.requires_grad_(False)], weight_decay=0.1, gain=1, topk=64)
    take_steps(optimizer, 2)
    late.requires_grad_(True)
    take_steps(optimizer, 1, first=2)
    optimizer.add_param_group({"params": [added], "lr": 0.1})
    take_steps(optimizer, 1, first=3)
    undisturbed = nn.Parameter(torch.zeros(30, 30))
    take_steps(DeMo([undisturbed], weight_decay=0.1, gain=1, topk=64), 4)
    torch.testing.assert_close(early, undisturbed)

    early.requires_grad_(False).grad = None
    with collectives() as names:
        take_steps(optimizer, 1, first=4)
    assert names == ["all_gather"]
    torch.testing.assert_close(early, undisturbed)
    return snapshot([early, late, added])


def test_unfreezing_freezing_and_adding_groups(ranks):
    first, second = ranks(2).run(change_parameters_midway)
    assert identical(first, second)
    assert all(weight.any() for weight in first)


def disagree(about):
    params = [nn.Parameter(torch.zeros(30, 30)), nn.Parameter(torch.zeros(9), requires_grad=False)]
    if about == "options":
        with pytest.raises(RuntimeError, match="topk is 8 on rank 0 but 9 on rank 1"):
            DeMo(params, topk=8 + rank())
        return
    optimizer = DeMo(params)
    saved = copy.deepcopy(optimizer.state_dict())
    take_steps(optimizer, 1)
    before = snapshot(params)
    if rank() == 1:
        params[1].requires_grad_(True) if about == "parameters" else optimizer.load_state_dict(saved)
    message = "parameter 1 is absent on rank 0" if about == "parameters" else "step is 1 on rank 0 but 0 on rank 1"
    with pytest.raises(RuntimeError, match=message):
        take_steps(optimizer, 1)
    assert identical(params, before)


@pytest.mark.parametrize("about", ["options", "parameters", "step"])
def test_disagreement_is_named_on_every_rank(ranks, about):
    ranks(2).run(disagree, about)


def meet_bad_gradient(value, update):
    param, twin = (nn.Parameter(torch.zeros(70, 70)) for _ in range(2))
    optimizer, without = DeMo([param], update=update), DeMo([twin], update=update)

    def bad_step():
        param.grad = noise(70, 70, seed=rank())
        if rank() == 1:
            param.grad[69, 3] = value
        optimizer.step()

    with pytest.warns(UserWarning, match="on rank 1 is not finite at step 0"):
        bad_step()
    twin.grad = None if rank() == 1 else param.grad
    without.step()
    for each in (optimizer, without):
        take_steps(each, 1)
    assert torch.equal(param, twin)

    with pytest.warns(UserWarning, match="on rank 1 is not finite at step 2"):
        bad_step()
    for _ in range(8):
        bad_step()
    with pytest.raises(FloatingPointError, match="on rank 1 has not been finite for 10 steps in a row"):
        bad_step()
    assert param.isfinite().all()


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("update", ["adam", "sign"])
def test_non_finite_gradient_is_left_out_and_stops_every_rank_if_it_lasts(ranks, value, update):
    ranks(2).run(meet_bad_gradient, value, update)


def drift(what):
    params = [nn.Parameter(torch.zeros(30, 30)) for _ in range(3)]
    optimizer = DeMo(params, lr=1e-4)
    if rank() == 1 and what == "learning rates":
        optimizer.param_groups[0]["lr"] = 0.5
    elif rank() == 1:
        params[2].data[4, 4] = 1e-3
    with recorded_warnings() as messages:
        take_steps(optimizer, 3)
    assert [what in message for message in messages] == [True]
    assert (params[0].abs().max() < 0.01) == (what != "learning rates")
    return snapshot(params)


@pytest.mark.parametrize("what", ["learning rates", "Parameter 2 differs"])
def test_drift_is_reported_and_the_ranks_stay_equal(ranks, what):
    assert identical(*ranks(2).run(drift, what))


def overflow_on_rank_1(scaled):
    param = nn.Parameter(noise(30, 30, seed=0))
    optimizer, scaler = DeMo([param], update="identity"), torch.amp.GradScaler("cpu", 64.0, enabled=scaled)
    for step in range(3):
        optimizer.zero_grad()
        overflows = (step, rank()) == (1, 1)
        if scaled or not overflows:
            scaler.scale((param * noise(30, 30, seed=rank())).sum() * (math.inf if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    return snapshot([param])


def test_rank_that_overflows_under_a_grad_scaler_sits_the_step_out(ranks):
    assert identical(*ranks(2).run(overflow_on_rank_1, True), *ranks(2).run(overflow_on_rank_1, False))


def test_a_tile_comes_to_rest_where_adams_would():
    """As the embedding of a rare token must. A sign would keep moving it by whole steps."""
    weights = [nn.Parameter(torch.zeros(64, 64)) for _ in range(2)]
    optimizers = DeMo(weights[:1], lr=1.0, topk=64), torch.optim.Adam(weights[1:], 1.0, (0.9, 0.99))
    for step in range(400):
        before = weights[0].detach().clone()
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = noise(64, 64, seed=0) * (step == 0)
            optimizer.step()
    assert (weights[0] - weights[1]).abs().mean() < 0.005 * weights[1].abs().mean()
    assert (weights[0] - before).abs().mean() < 1e-3
