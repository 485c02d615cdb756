"""Runs of the GPT in one process, with all their workers stacked.

Weights and gradients are shaped (runs, workers, parameters). The methods' coefficients come from the product's rules,
and the compression from its functions. tests/test_loss_benchmark.py compares the result with real ranks.
"""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from losses.optimizers import set_rates
from losses.runs import Run, Scores
from losses.stacked_methods import STACKS, Member
from losses.tasks import TASKS


def train(runs: Sequence[Run]) -> dict[Run, tuple[nn.Module, Scores]]:
    """Each run's model, with its workers' mean weights, and its scores. The runs agree in steps and in every size."""
    task, first = TASKS["gpt"], runs[0]
    members = [Member(run, task.model(run)) for run in runs]
    members.sort(key=lambda member: repr(member.kind))
    shapes = {name: param.shape for name, param in members[0].model.named_parameters()}
    sizes = [shape.numel() for shape in shapes.values()]
    weights = torch.empty(len(runs), first.workers, sum(sizes))
    gradients = torch.empty_like(weights)
    for member, own, gradient in zip(members, weights, gradients, strict=True):
        member.move_into(own, gradient)
    stacks, start = [], 0
    for _, group in groupby(members, key=lambda member: member.kind):
        alike = list(group)
        rows, start = slice(start, start + len(alike)), start + len(alike)
        stacks.append(STACKS[alike[0].run.method](alike, weights[rows], gradients[rows]))

    examples = task.examples()
    draws = torch.stack([task.draws(member.run) for member in members], dim=1).flatten(1, 2)
    parts, gradient_parts = (each.flatten(0, 1).split(sizes, dim=1) for each in (weights, gradients))
    for step, drawn in enumerate(draws):
        params = {
            name: part.unflatten(1, shape).requires_grad_()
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
        return torch.baddbmm(params[f"{name}.bias"][:, None], x, params[f"{name}.weight"].mT)

    def norm(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, x.shape[-1:]) * params[f"{name}.weight"][:, None] + params[f"{name}.bias"][:, None]

    workers, batch, length = windows[..., 1:].shape
    table = params["characters.weight"]
    one_hot = table.new_zeros(workers, batch * length, table.shape[1])
    one_hot.scatter_(2, windows[..., :-1].reshape(workers, -1, 1), 1)
    x = ((one_hot @ table).unflatten(1, (batch, length)) + params["positions.weight"][:, None]).flatten(1, 2)
    for block in (f"blocks.{index}" for index in range(layers)):
        qkv = linear(norm(x, f"{block}.norm"), f"{block}.qkv").view(workers * batch, length, 3, -1, 32)
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + linear(attended.transpose(1, 2).reshape(x.shape), f"{block}.out")
        x = x + linear(F.gelu(linear(norm(x, f"{block}.mlp.0"), f"{block}.mlp.1")), f"{block}.mlp.3")
    logits = linear(norm(x, "head.0"), "head.1").log_softmax(dim=2)
    return -logits.gather(2, windows[..., 1:].reshape(workers, -1, 1)).sum() / (batch * length)
