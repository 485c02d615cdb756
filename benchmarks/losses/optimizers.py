"""The user's optimizers, which a method then takes over."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from losses.runs import Run

NARROW = {"width": 32, "layers": 1}  # the model from which CompleteP carries a learning rate


class Lion(Optimizer):
    """The sign method of arXiv 2302.06675, which torch does not ship."""

    def __init__(self, params: Iterable[Tensor], lr: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": 0.1})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param.sub_(momentum.lerp(param.grad, 0.1).sign_(), alpha=group["lr"])
                momentum.lerp_(param.grad, 0.01)


def optimizers_for(model: nn.Module, run: Run) -> list[Optimizer]:
    def adamw(params: Any) -> Optimizer:
        return torch.optim.AdamW(params, run.lr, betas=(0.9, 0.99), weight_decay=0.1, fused=True)

    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    match run.optimizer:
        case "adamw":
            return [adamw(params.values())]
        case "completep":
            return [adamw(complete_p_(model, run.width / NARROW["width"], run.layers / NARROW["layers"], run.lr))]
        case "sgd":
            return [torch.optim.SGD(params.values(), run.lr, momentum=0.9, weight_decay=5e-4)]
        case "rmsprop":
            return [torch.optim.RMSprop(params.values(), run.lr)]
        case "adafactor":
            return [torch.optim.Adafactor(params.values(), run.lr)]
        case "adamw8bit":
            from bitsandbytes.optim import AdamW8bit

            return [AdamW8bit(params.values(), run.lr, betas=(0.9, 0.99), weight_decay=0.1)]
        case "schedule_free":
            from schedulefree import AdamWScheduleFree

            optimizer = AdamWScheduleFree(params.values(), run.lr, betas=(0.9, 0.99), weight_decay=0.1)
            optimizer.train()
            return [optimizer]
        case "lion":
            return [Lion(params.values(), run.lr)]
        case "muon":  # for the blocks' matrices, as its authors advise
            hidden = [params.pop(name) for name in list(params) if "blocks" in name and params[name].ndim == 2]
            return [torch.optim.Muon(hidden, run.lr, adjust_lr_fn="match_rms_adamw"), adamw(params.values())]
    raise ValueError(f"There is no optimizer {run.optimizer!r}.")


@torch.no_grad()
def complete_p_(gpt: nn.Module, wider: float, deeper: float, lr: float) -> list[dict[str, Any]]:
    """Rescale a new GPT by CompleteP (arXiv 2505.01618), and return its parameter groups.

    CompleteP divides each residual branch by ``deeper`` and the logits by ``wider``. Under Adam that is the same as
    dividing the last layer's weights and learning rate, so the example's model needs no change.
    """
    groups: dict[float, list[Tensor]] = {}
    for name, param in gpt.named_parameters():
        factor = 1 / wider if param.ndim == 2 and name.startswith(("blocks", "head")) else 1.0
        if ".out." in name or ".mlp.3." in name:
            factor /= deeper
            param /= deeper
        elif name == "head.1.weight":
            param /= wider**0.5  # torch's initialisation has the other half
        groups.setdefault(factor, []).append(param)
    return [{"params": params, "lr": lr * factor, "weight_decay": 0.1 / factor} for factor, params in groups.items()]


def clip_and_step(model: nn.Module, optimizers: Iterable[Optimizer], run: Run, lr_factor: float) -> None:
    """Everything in a training step that follows the backward pass."""
    if run.clip and run.optimizer != "sgd":  # whose recipes do not clip
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * lr_factor
        optimizer.step()
    model.zero_grad()


def end_training(optimizers: Iterable[Optimizer]) -> None:
    """A schedule-free optimizer puts in the weights that are meant for evaluation."""
    for optimizer in optimizers:
        if hasattr(optimizer, "eval"):
            optimizer.eval()
