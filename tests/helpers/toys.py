"""A small model and its data, shared by the front ends' tests."""

import torch
import torch.distributed as dist
from ranks import rank, snapshot
from torch import nn
from torch.utils.data import DataLoader

from lightning_demo.optim import DeMo

BATCH = 4


def network(seed=0, norm=False):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(20, 70), nn.BatchNorm1d(70) if norm else nn.Tanh(), nn.Linear(70, 20))


def loss_of(model, batch):
    return (model(batch).float() - batch.roll(1, dims=1)).square().mean()


def own_batches(count=8):
    """This rank's data, which no sampler needs to split."""
    return torch.randn(count, BATCH, 20, generator=torch.Generator().manual_seed(rank()))


def loader(count=8):
    return DataLoader(own_batches(count), batch_size=None)


def adamw(params):
    return torch.optim.AdamW(params, lr=0.01, betas=(0.9, 0.99), weight_decay=0.1)


def schedule(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.7)


def plain_loop(count=8, accumulate=1, clip=None, skip=(), **options):
    """What every front end must equal: the plain optimizer in a hand-written loop. ``skip`` is (step, rank)s."""
    model = network()
    optimizer = DeMo(model.parameters(), lr=0.01, weight_decay=0.1, **options)
    scheduler = schedule(optimizer)
    for step, batches in enumerate(own_batches(count).split(accumulate)):
        optimizer.zero_grad()
        for batch in batches if (step, rank()) not in skip else ():
            (loss_of(model, batch) / accumulate).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        scheduler.step()
    return snapshot(model.parameters())


def overflow_at(model, step, ranks):
    """Make one backward pass overflow on these ranks."""
    passes = iter(range(10**6))
    next(model.parameters()).register_hook(
        lambda grad: grad * torch.inf if next(passes) == step and dist.get_rank() in ranks else grad
    )


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def take_steps(optimizer, steps, first=0):
    for step in range(first, first + steps):
        for index, param in enumerate(p for group in optimizer.param_groups for p in group["params"]):
            if param.requires_grad:
                param.grad = noise(*param.shape, seed=1000 * step + 10 * index + rank()).to(param)
        optimizer.step()
