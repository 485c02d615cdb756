"""Many runs of the GPT in one process, with all their workers stacked so that they fill a GPU.

Weights and gradients are shaped (runs, workers, parameters). The methods' coefficients come from the product's rules,
and the compression from its functions. tests/test_loss_benchmark.py compares the result with real ranks.
"""

from collections.abc import Hashable, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from losses.optimizers import set_rates
from losses.runs import Run, Scores
from losses.stacked_methods import STACKS, Member
from losses.tasks import TASKS


def cohort_of(run: Run) -> Hashable:
    """Runs that agree in this can be stacked."""
    return run.steps, run.workers, run.batch, run.width, run.layers


def train(runs: Sequence[Run], device: torch.device, dtype: torch.dtype) -> dict[Run, tuple[nn.Module, Scores]]:
    """Each run's model, with its workers' mean weights, and its scores. Gradients are computed in ``dtype``."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles anew for every count of workers
    task, first = TASKS["gpt"], runs[0]
    members = [Member(run, task.model(run).to(device)) for run in runs]
    members.sort(key=lambda member: repr(member.kind))
    shapes = {name: param.shape for name, param in members[0].model.named_parameters()}
    sizes = [shape.numel() for shape in shapes.values()]
    weights = torch.empty(len(runs), first.workers, sum(sizes), device=device)
    gradients = torch.empty_like(weights)
    for member, own, gradient in zip(members, weights, gradients, strict=True):
        member.move_into(own, gradient)
    stacks, start = [], 0
    for _, group in groupby(members, key=lambda member: member.kind):
        alike = list(group)
        rows, start = slice(start, start + len(alike)), start + len(alike)
        stacks.append(STACKS[alike[0].run.method](alike, weights[rows], gradients[rows]))

    examples = task.examples().to(device)
    draws = torch.stack([task.draws(member.run) for member in members], dim=1).flatten(1, 2).to(device)
    parts, gradient_parts = (each.flatten(0, 1).split(sizes, dim=1) for each in (weights, gradients))
    for step, drawn in enumerate(draws):
        params = {
            name: part.to(dtype).unflatten(1, shape).requires_grad_()
            for (name, shape), part in zip(shapes.items(), parts, strict=True)
        }
        loss = summed_loss(params, examples[drawn], first.layers)
        for part, gradient in zip(gradient_parts, torch.autograd.grad(loss, list(params.values())), strict=True):
            part.view_as(gradient).copy_(gradient)
        set_rates((each for member in members for each in member.optimizers), task.lr_factor(step, first.steps))
        for stack in stacks:
            stack.step(step + 1)

    weights[:, 0] = weights.mean(dim=1)
    with torch.no_grad():
        return {member.run: (member.model, task.scores(member.model, member.run)) for member in members}


def summed_loss(params: dict[str, Tensor], windows: Tensor, layers: int) -> Tensor:
    """The example's GPT, with a leading dimension of workers on its parameters and on the windows."""

    def linear(x: Tensor, name: str) -> Tensor:
        weight, bias = params[f"{name}.weight"], params[f"{name}.bias"]
        extra = -bias.shape[1] % 8  # tensor cores need aligned rows
        if extra:
            weight, bias = F.pad(weight, (0, 0, 0, extra)), F.pad(bias, (0, extra), value=-1e4)
        return torch.baddbmm(bias[:, None], x, weight.mT)

    def norm(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, x.shape[-1:]) * params[f"{name}.weight"][:, None] + params[f"{name}.bias"][:, None]

    workers, batch, length = windows[..., 1:].shape
    table = params["characters.weight"]
    table = F.pad(table, (0, 0, 0, -table.shape[1] % 8))
    one_hot = table.new_zeros(workers, batch * length, table.shape[1])
    one_hot.scatter_(2, windows[..., :-1].reshape(workers, -1, 1), 1)
    x = ((one_hot @ table).unflatten(1, (batch, length)) + params["positions.weight"][:, None]).flatten(1, 2)
    for block in (f"blocks.{index}" for index in range(layers)):
        qkv = linear(norm(x, f"{block}.norm"), f"{block}.qkv").view(workers * batch, length, 3, -1, 32)
        attended = _attention(*(each.transpose(1, 2) for each in qkv.unbind(2)))
        x = x + linear(attended.transpose(1, 2).reshape(x.shape), f"{block}.out")
        x = x + linear(F.gelu(linear(norm(x, f"{block}.mlp.0"), f"{block}.mlp.1")), f"{block}.mlp.3")
    logits = linear(norm(x, "head.0"), "head.1").log_softmax(dim=2, dtype=torch.float32)
    return -logits.gather(2, windows[..., 1:].reshape(workers, -1, 1)).sum() / (batch * length)


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.is_cuda:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)
    # On a CPU, torch's own kernel is slow in bf16.
    future = q.new_full((q.shape[2], q.shape[2]), -torch.inf).triu(1)
    scores = torch.baddbmm(future, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=q.shape[3] ** -0.5)
    return (scores.softmax(dim=2) @ v.flatten(0, 1)).view(q.shape)
