"""The harness that every variant goes through: the same gradients for the optimizer and for the reference."""

import torch
import torch.distributed as dist
from ranks import rank, snapshot
from reference_demo import Reference

from lightning_demo.compression import layout
from lightning_demo.job.takeover import take_over
from lightning_demo.optim import DeMo
from lightning_demo.options import DeMoOptions
from lightning_demo.sync.engine import engine_of

SHAPES = [(), (5,), (37,), (16, 16), (16, 16), (16, 16), (41, 23), (2, 50), (6, 5, 3), (9, 4, 3, 3), (2, 3, 7, 3, 4)]
HIDDEN = (3, 4, 5, 8, 9)  # the others are vectors, the last matrix, or have rows that no matrix takes as input
STEPS, LR, WEIGHT_DECAY = 4, 0.05, 0.1


def gradient(index, shape, step, worker):
    """Parameter 4 has no gradient on worker 0 at step 1, and none anywhere at step 2."""
    if index == 4 and (step == 2 or (step, worker) == (1, 0)):
        return None
    return torch.randn(shape, generator=torch.Generator().manual_seed(1000 * index + 10 * step + worker))


def initial_weights(device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in SHAPES]


def optimizer_for(params, options):
    """With an ``eps`` it stands in for AdamW. A large one breaks the ties in Adam's first step."""
    if "eps" not in options:
        return DeMo(params, LR, WEIGHT_DECAY, **options)
    optimizer = torch.optim.AdamW(params, LR, (0.9, 0.99), options["eps"], WEIGHT_DECAY)
    take_over(optimizer, DeMoOptions.from_keywords({name: options[name] for name in options.keys() - {"eps"}}))
    return optimizer


def gain_of(optimizer):
    """What DeMo has measured so far, with a worker for each rank."""
    return engine_of(optimizer)._packets.headers.statistics().gain(dist.get_world_size())


def train(options, device="cpu", small_slabs=True, gains=None):
    """The weights after each step. The gain that has been measured for each is added to ``gains``."""
    sizes = layout.CPU_SLAB, layout.GPU_SLAB
    if small_slabs:  # so that parameters both share slabs and span several
        layout.CPU_SLAB = layout.GPU_SLAB = 640
    try:
        params = initial_weights(device)
        optimizer = optimizer_for(params, options)
        history = []
        for step in range(STEPS):
            for index, param in enumerate(params):
                grad = gradient(index, param.shape, step, rank())
                param.grad = None if grad is None else grad.to(device)
            if gains is not None:
                gains.append(gain_of(optimizer))
            optimizer.step()
            history.append(snapshot(params))
        return history
    finally:
        layout.CPU_SLAB, layout.GPU_SLAB = sizes


def reference_results(settings, workers=None):
    """For each parameter, the reference's weights after the last step, and which of them no near-tie has touched."""
    workers = workers or (dist.get_world_size() if dist.is_initialized() else 1)
    settings = dict(settings)
    eps, gains = settings.pop("eps", 1e-8), settings.pop("measured_gains", [None] * STEPS)
    for index, initial in enumerate(initial_weights()):
        reference = Reference(initial, workers, is_hidden=index in HIDDEN, **settings)
        for step, gain in enumerate(gains):
            gradients = [gradient(index, initial.shape, step, worker) for worker in range(workers)]
            reference.step(gradients, LR, WEIGHT_DECAY, eps=eps, measured_gain=gain)
        yield reference.result()


def assert_matches_reference(weights, settings, workers=None, atol=2e-5, least_trusted=0.7):
    compared = 0
    for ours, (expected, trusted) in zip(weights, reference_results(settings, workers), strict=True):
        torch.testing.assert_close(ours[trusted], expected[trusted].float(), atol=atol, rtol=0)
        compared += int(trusted.sum())
    assert compared >= least_trusted * sum(weight.numel() for weight in weights)


def assert_matches_reference_in_bf16(weights, settings):
    """For Muon on a GPU, which orthogonalises in bf16. Errors are measured against the length of the whole update.

    Newton-Schulz magnifies rounding in the directions that a compressed matrix lacks. With bf16 on a CPU, that puts
    one small matrix up to 21% off, and all parameters together 5%.
    """
    assert_matches_reference(weights, settings, atol=0.1, least_trusted=0.4)  # this only catches a stray element
    errors, updates = [], []
    for ours, initial, (expected, trusted) in zip(weights, initial_weights(), reference_results(settings), strict=True):
        errors.append((ours - expected)[trusted].norm())
        updates.append((initial.detach() - expected)[trusted].norm())
    errors, updates = torch.stack(errors), torch.stack(updates)
    assert (errors <= 0.3 * updates).all(), f"parameters are off by {errors / updates} of their updates"
    assert errors.norm() <= 0.1 * updates.norm(), f"the model is off by {errors.norm() / updates.norm()} of its update"
