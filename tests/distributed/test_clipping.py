"""torch's clipping acts on the workers' mean gradient."""

import gc
import math

import pytest
import torch
from fronts import METHODS, accelerator
from ranks import collectives, identical, rank, snapshot
from recording import recorded_warnings, through_a_file
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from toys import loss_of, network, noise, own_batches

from lightning_demo.optim import MTDAO, DeMo

SHAPES = [(300, 200), (64,), (5, 3)]


def gradients(shapes, shared, worker):
    return [shared * noise(*shape, seed=99) + noise(*shape, seed=worker) for shape in shapes]


def with_gradients(cls, shapes, values, **options):
    params = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    for param, value in zip(params, values, strict=True):
        param.grad = value.clone()
    return params, cls(params, **options)


def clip(shapes, shared):
    own = gradients(shapes, shared, rank())
    params, _optimizer = with_gradients(DeMo, shapes, own)
    norm = clip_grad_norm_(iter(params), 0.5)
    torch.testing.assert_close([param.grad for param in params], [each * 0.5 / norm for each in own])
    return norm.item()


@pytest.mark.parametrize("workers", [2, 5])
@pytest.mark.parametrize(("shapes", "shared", "error"), [(SHAPES, 0, 0.15), (SHAPES, 9, 0.01), (SHAPES[1:], 0, 0.01)])
def test_all_ranks_get_the_norm_of_the_mean_gradient_and_clip_by_it(ranks, workers, shapes, shared, error):
    (norm,) = set(ranks(workers).run(clip, shapes, shared))
    each = [torch.cat([part.flatten() for part in gradients(shapes, shared, worker)]) for worker in range(workers)]
    assert norm == pytest.approx((sum(each) / workers).norm().item(), rel=error)


def clip_with_one_bad_gradient():
    (param,), _optimizer = with_gradients(DeMo, [(4,)], [torch.full((4,), math.inf if rank() else 2.0)])
    assert clip_grad_norm_(param, 1.0).isnan()
    assert rank() or param.grad.tolist() == pytest.approx([1.0] * 4, rel=0.01)
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(param, 1.0, error_if_nonfinite=True)


def test_a_gradient_that_is_not_finite_is_reported_to_all_and_spoils_no_other(ranks):
    ranks(2).run(clip_with_one_bad_gradient)


def clip_a_rare_value():
    (param,), _optimizer = with_gradients(DeMo, [(2,)], [torch.tensor([0.0 if rank() else 10.0, 0.0])])
    clip_grad_value_([param], 1.0)
    return param.grad[0].item()


def test_clipping_by_value_limits_the_mean(ranks):
    assert sum(ranks(2).run(clip_a_rare_value)) / 2 == pytest.approx(1, rel=0.01)


def meet_a_spike_between_averagings():
    (param,), optimizer = with_gradients(MTDAO, [(4,)], [torch.ones(4)], sync_every=4)
    for _ in range(5):
        param.grad = torch.ones(4)
        clip_grad_norm_([param], 9.0)
        optimizer.step()
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    param.grad = torch.full((4,), 1.0 if rank() else 100.0)
    with collectives() as names:
        norm = clip_grad_norm_([param], 9.0)
    assert not names
    return norm.item()


def test_between_averagings_a_spike_counts_as_it_would_in_the_mean(ranks):
    assert ranks(2).run(meet_a_spike_between_averagings) == pytest.approx([101, 2], rel=0.02)


def clip_unevenly(method):
    """Rank 1 skips two steps with their clipping, and rank 0 alone asks for a second norm at another."""
    host, model = accelerator(method), network()
    model, optimizer = host.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    with recorded_warnings():
        for step, batch in enumerate(own_batches(8)):
            host.backward(loss_of(model, batch))
            if (step, rank()) not in ((0, 1), (3, 1)):
                for _ in range(1 + ((step, rank()) == (7, 0))):
                    clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
            optimizer.zero_grad()
        host.wait_for_everyone()
    return snapshot(model.parameters())


@pytest.mark.parametrize("method", METHODS)
def test_ranks_that_clip_unequally_often_do_not_hang(ranks, method):
    assert identical(*ranks(2).run(clip_unevenly, method))


def patches_come_off():
    def inner():
        return clip_grad_norm_.__closure__[0].cell_contents

    assert inner() is clip_grad_norm_.__wrapped__
    optimizer = DeMo([nn.Parameter(torch.zeros(3))])
    assert inner() is not clip_grad_norm_.__wrapped__
    del optimizer
    gc.collect()
    assert inner() is clip_grad_norm_.__wrapped__


def in_a_fresh_group():
    torch.distributed.init_process_group("gloo")
    patches_come_off()
    torch.distributed.destroy_process_group()


def test_torch_is_left_as_it_was_once_the_optimizer_is_gone(processes):
    for status, output in processes.run(in_a_fresh_group).values():
        assert status == 0, output
