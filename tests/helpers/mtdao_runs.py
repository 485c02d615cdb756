"""Runs of MT-DAO on given gradients, shared by its tests."""

import warnings
from contextlib import contextmanager

import torch
from ranks import rank, snapshot
from reference_mtdao import Reference, Settings

from lightning_demo.methods.mtdao import local
from lightning_demo.methods.mtdao import worker as own
from lightning_demo.optim import MTDAO
from lightning_demo.sync import wires

SHAPES = [(), (5,), (0, 3), (16, 16), (7, 9), (41, 23), (6, 5, 3), (9, 4, 3, 3), (4, 4)]
STEPS, LR, WEIGHT_DECAY = 13, 0.05, 0.1


def gradients(step, worker):
    """Worker 0 meets parameter 4 late, all leave 6 alone for a while and 8 for good, and worker 0 has a NaN."""
    generator = torch.Generator().manual_seed(100 * step + worker)
    grads = [torch.randn(shape, generator=generator) for shape in SHAPES]
    if (step, worker) == (5, 0):
        grads[3][2, 2] = torch.nan
    absent = {8} | ({4} if worker == 0 and step < 7 else set()) | ({6} if 3 <= step < 9 else set())
    return [None if index in absent else grad for index, grad in enumerate(grads)]


def initial_weights(device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(shape, generator=generator).to(device, dtype) for shape in SHAPES]
    weights[7] = weights[7].contiguous(memory_format=torch.channels_last)
    return [weight.requires_grad_() for weight in weights]


def build(options, **where):
    params = initial_weights(**where)
    return params, MTDAO(params, LR, WEIGHT_DECAY, **options)


def advance(params, optimizer, steps, worker=None):
    """The weights after each of the steps."""
    history = []
    for step in steps:
        for param, grad in zip(params, gradients(step, rank() if worker is None else worker), strict=True):
            param.grad = None if grad is None else grad.to(param)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The gradient on")
            optimizer.step()
        history.append(snapshot(params))
    return history


def train(options, **where):
    return advance(*build(options, **where), range(STEPS))


@contextmanager
def as_on_a_large_gpu_model():
    """Parameters both share buckets and span several, and a gradient that is not finite is masked."""
    before = wires.BUCKET_ELEMENTS, local.CPU_BATCH, local.GPU_BATCH, own.MASKING_DEVICES
    wires.BUCKET_ELEMENTS, local.CPU_BATCH, local.GPU_BATCH, own.MASKING_DEVICES = 400, 300, 300, ("cpu", "cuda")
    try:
        yield
    finally:
        wires.BUCKET_ELEMENTS, local.CPU_BATCH, local.GPU_BATCH, own.MASKING_DEVICES = before


def assert_matches_reference(histories, settings, atol=2e-5, agree_after=()):
    """``histories`` has each worker's weights after each step."""
    reference = Reference(initial_weights(), len(histories), settings)
    for step in range(STEPS):
        reference.step([gradients(step, worker) for worker in range(len(histories))], LR, WEIGHT_DECAY)
        if step in agree_after:
            reference.agree()
        for worker, history in enumerate(histories):
            expected = [weight.float() for weight in reference.weights(worker)]
            torch.testing.assert_close(history[step], expected, atol=atol, rtol=0)


TWO = {"betas": (0.5, 0.99), "omegas": (0.3, 0.6), "momenta_every": (2, "never")}


VARIANTS = {
    "adam": Settings(),
    "adam, warm-up and gain": Settings(momentum_warmup=0.6, gain=3.0, betas=(0.8,)),
    "adam, the default gain": Settings(momentum_warmup=0.6, gain=None),
    "adam, two momenta, clipped": Settings(**TWO, clip=20.0),
    "adam, no momentum": Settings(betas=(), omegas=(), momenta_every=()),
    "adopt": Settings("adopt", betas=(0.9,), beta2=0.9),
    "adopt, two momenta, warm-up": Settings("adopt", **TWO, momentum_warmup=0.5, second_moment_every="never"),
    "sgdm": Settings("sgdm", betas=(0.9,), omegas=(1.0,), clip=5.0),
    "sgdm, two momenta": Settings("sgdm", **TWO, weights_every=4),
    "muon": Settings("muon", momentum_warmup=0.5, clip=20.0),
    "muon, two momenta, overlap": Settings("muon", **TWO, overlap=True),
    "nesterov": Settings(outer="nesterov", outer_lr=0.7, outer_momentum=0.6),
    "every step": Settings(weights_every=1, momenta_every=(1,), second_moment_every=1),
    "a growing period": Settings(weights_every=6, period_warmup=11),
    "a growing period, overlap": Settings(
        overlap=True, weights_every=8, momenta_every=(8,), second_moment_every=8, period_warmup=12
    ),
    "overlap": Settings(overlap=True, betas=(0.8,), outer="nesterov", outer_lr=0.7),
    "overlap by two steps": Settings(overlap=True, weights_every=8, momenta_every=(8,), second_moment_every=8),
}
