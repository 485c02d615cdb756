"""A run of the GPT in one process, with its workers stacked. At these sizes that is much faster than taking turns.

Weights and gradients are shaped (workers, parameters). The methods' coefficients come from the product's rules, and the
compression from its functions. tests/test_loss_benchmark.py compares the result with real ranks.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from losses.optimizers import optimizers_for, set_rates
from losses.runs import Run, Scores
from losses.stacked_methods import STACKS
from losses.tasks import TASKS


def train(run: Run) -> tuple[nn.Module, Scores]:
    """The model with its workers' mean weights, and its scores."""
    task = TASKS["gpt"]
    model = task.model(run)
    optimizers, examples = optimizers_for(model, run), task.examples()
    stacks = [STACKS[run.method](run, optimizer) for optimizer in optimizers]
    views = {param: each for stack in stacks for param, each in stack.views.items()}
    for step, drawn in enumerate(task.draws(run)):
        params = {name: views[param].weights.detach().requires_grad_() for name, param in model.named_parameters()}
        gradients = torch.autograd.grad(summed_loss(params, examples[drawn], run.layers), list(params.values()))
        for param, gradient in zip(model.parameters(), gradients, strict=True):
            views[param].gradients.copy_(gradient.mean(dim=0) if run.method == "ddp" else gradient)
        norms = sum(stack.gradients.square().sum(dim=1, keepdim=True) for stack in stacks).sqrt()
        set_rates(optimizers, task.lr_factor(step, run.steps))
        for stack in stacks:
            stack.gradients *= (1 / (norms + 1e-6)).clamp_(max=1)
            stack.step(step + 1)

    for stack in stacks:
        stack.weights[0] = stack.weights.mean(dim=0)
    with torch.no_grad():
        return model, task.scores(model, run)


def summed_loss(params: dict[str, Tensor], windows: Tensor, layers: int) -> Tensor:
    """The example's GPT, with a leading dimension of workers on its parameters and on the windows."""

    def linear(x: Tensor, name: str) -> Tensor:
        return torch.baddbmm(params[f"{name}.bias"][:, None], x, params[f"{name}.weight"].mT)

    def norm(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, x.shape[-1:]) * params[f"{name}.weight"][:, None] + params[f"{name}.bias"][:, None]

    workers, batch, length = windows[..., 1:].shape
    table = params["characters.weight"]
    rows = windows[..., :-1] + table.shape[1] * torch.arange(workers)[:, None, None]
    x = (F.embedding(rows, table.flatten(0, 1)) + params["positions.weight"][:, None]).flatten(1, 2)
    for block in (f"blocks.{index}" for index in range(layers)):
        qkv = linear(norm(x, f"{block}.norm"), f"{block}.qkv").view(workers * batch, length, 3, -1, 32)
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + linear(attended.transpose(1, 2).reshape(x.shape), f"{block}.out")
        x = x + linear(F.gelu(linear(norm(x, f"{block}.mlp.0"), f"{block}.mlp.1")), f"{block}.mlp.3")
    logits = linear(norm(x, "head.0"), "head.1").log_softmax(dim=2)
    return -logits.gather(2, windows[..., 1:].reshape(workers, -1, 1)).sum() / (batch * length)
