"""What an unknown optimizer does, found by running a tiny copy of it on made-up gradients."""

import copy
import inspect
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_demo.sync.params import Group
from lightning_demo.torch_patches import collectives_begun

_STEPS = 8  # RAdam takes SGD's steps for its first five
_GRADIENT_SIZE, _DECAY, _NEGLIGIBLE_DECAY = 0.01, 1e-3, 1e-12
_SHAPES = {0: (256,), 1: (256,), 2: (16, 16)}  # by the number of dimensions; any more make a convolution's


class Traits(NamedTuple):
    """Of one parameter group. The defaults are safe for any optimizer."""

    is_linear: bool = True  # its step grows with the gradient, as SGD's does
    has_momentum: bool = True
    is_adam: bool = False  # it takes Adam's steps, and ``betas[0] = 0`` turns its momentum off
    decay: float = 0.0  # a step shrinks the weights by this times lr times weight_decay, whatever the gradient
    weight_copies: frozenset[str] = frozenset()  # state from which it writes the weights, such as an fp32 master


class CommunicatingOptimizerError(TypeError):
    """The optimizer's own step runs collectives."""


def traits_of(optimizer: Any, groups: Sequence[Group]) -> list[Traits]:
    """Raises whatever a copy of the optimizer raises. The optimizer and the random generators are left as they are."""
    known: dict[str, Traits] = {}

    def of_group(group: Group) -> Traits:
        settings = {name: value for name, value in group.items() if name not in ("params", "param_names")}
        kinds = {(min(param.ndim, 3), param.dtype): param.device for param in group["params"] if param.requires_grad}
        if settings.get("weight_decay"):  # not zero, at which LAMB turns into Adam
            settings["weight_decay"] = _NEGLIGIBLE_DECAY
        key = repr((kinds, [each for each in settings.items() if each[0] not in ("lr", "initial_lr")]))
        if key not in known:
            known[key] = _common([_Trial(optimizer, settings, *kind, kinds[kind]).traits() for kind in kinds])
        return known[key]

    begun = collectives_begun()
    devices = {param.device for group in groups for param in group["params"] if param.is_cuda}
    eager = torch.compiler.set_stance("force_eager") if hasattr(torch.compiler, "set_stance") else nullcontext()
    with warnings.catch_warnings(), torch.random.fork_rng(devices), torch.inference_mode(False), eager:
        warnings.simplefilter("ignore")
        traits = [of_group(group) for group in groups]
    if collectives_begun() != begun:
        raise CommunicatingOptimizerError(
            f"{type(optimizer).__name__} communicates between ranks in its step, and so counts on all of them having"
            " the same gradient. Use a version of it that is meant for a single device."
        )
    return traits


def _common(found: Sequence[Traits]) -> Traits:
    """An optimizer may treat a group's vectors and matrices differently."""
    if not found:
        return Traits()
    return Traits(
        is_linear=any(each.is_linear for each in found),
        has_momentum=any(each.has_momentum for each in found),
        is_adam=all(each.is_adam for each in found),
        decay=min(each.decay for each in found),
        weight_copies=frozenset().union(*(each.weight_copies for each in found)),
    )


class _Trial:
    """Copies of an optimizer with one group's settings, each on one small parameter."""

    def __init__(self, optimizer: Any, settings: Group, ndim: int, dtype: torch.dtype, device: torch.device) -> None:
        self._optimizer, self._dtype, self._settings = optimizer, dtype, dict(settings)
        if (lr := settings.get("lr")) is not None:
            # A warm-up starts from zero, and a small rate would be lost in the rounding of the weights.
            self._settings["lr"] = lr * 0 + max(float(settings.get("initial_lr", lr)), 1e-3)
        shape, generator = (1 + _STEPS, *_SHAPES.get(ndim, (8, 8, 2, 2))), torch.Generator().manual_seed(0)
        drawn = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)
        self._weights, self._gradients = 0.1 * drawn[0], _GRADIENT_SIZE * drawn[1:]

    def traits(self) -> Traits:
        gradients, steps = self._gradients, self._steps(self._gradients)
        other_past = torch.cat([-gradients[:-1], gradients[-1:]])
        return Traits(
            is_linear=bool(self._steps(8 * gradients)[-1].norm() > 4 * steps[-1].norm()),
            has_momentum=not _is_close(self._steps(other_past)[-1], steps[-1]),
            is_adam=self._is_adam(steps),
            decay=self._decay(steps),
            weight_copies=self._weight_copies(),
        )

    def _is_adam(self, steps: Tensor) -> bool:
        betas, lr = self._settings.get("betas"), self._settings.get("lr")
        if lr is None or not isinstance(betas, Sequence) or len(betas) != 2:
            return False

        def adams(beta1: float) -> Tensor:
            weights, eps = torch.nn.Parameter(self._weights.clone()), self._settings.get("eps")
            settings = (float(lr), (beta1, float(betas[1])), eps if isinstance(eps, float) else 1e-8)
            adam = torch.optim.Adam([weights], *settings, maximize=bool(self._settings.get("maximize")))
            return _run(adam, weights, self._gradients)

        return _is_close(steps, adams(float(betas[0]))) and _is_close(
            self._steps(self._gradients, betas=(0 * betas[0], betas[1])), adams(0.0)
        )

    def _decay(self, steps: Tensor) -> float:
        if "weight_decay" not in self._settings or self._settings.get("lr") is None:
            return 0.0
        decayed = self._steps(self._gradients, weight_decay=_DECAY / float(self._settings["lr"]))
        weights, extra = self._weights - decayed.cumsum(dim=0) + decayed, decayed - steps
        share = float((extra[0] * weights[0]).sum() / weights[0].square().sum())
        is_decoupled = all(_is_close(more, share * each, 0.2) for more, each in zip(extra, weights, strict=True))
        return float(f"{share / _DECAY:.2g}") if is_decoupled else 0.0

    def _weight_copies(self) -> frozenset[str]:
        twin, weights = self._twin(self._dtype)
        first = weights.detach().float().clone()
        _run(twin, weights, self._gradients.to(self._dtype))
        return frozenset(
            name
            for name, value in twin.state[weights].items()
            if type(value) is Tensor and value.shape == weights.shape and not torch.equal(value.float(), first)
            if _is_close(value.float(), weights.detach().float(), 0.5)
        )

    def _steps(self, gradients: Tensor, **changes: Any) -> Tensor:
        return _run(*self._twin(torch.float32, **changes), gradients)

    def _twin(self, dtype: torch.dtype, **changes: Any) -> tuple[Optimizer, Tensor]:
        cls, weights = type(self._optimizer), torch.nn.Parameter(self._weights.to(dtype, copy=True))
        settings, accepted = copy.deepcopy(self._settings | changes), inspect.signature(cls).parameters
        arguments = {name: value for name, value in self._optimizer.defaults.items() if name in accepted}
        twin = cls([{**settings, "params": [weights]}], **copy.deepcopy(arguments))
        # Some optimizers keep arguments in attributes rather than in the groups.
        vars(twin).update(each for each in vars(self._optimizer).items() if _is_setting(each[1]))
        if callable(train := getattr(twin, "train", None)):
            train()
        return twin, weights


def _is_setting(value: object) -> bool:
    return isinstance(value, bool | int | float | str)


def _run(optimizer: Optimizer, weights: Tensor, gradients: Tensor) -> Tensor:
    """What each step took off the weights."""
    history = [weights.detach().clone()]
    for gradient in gradients:
        weights.grad = gradient.clone()
        optimizer.step()
        history.append(weights.detach().clone())
    return -torch.stack(history).float().diff(dim=0)


def _is_close(actual: Tensor, expected: Tensor, tolerance: float = 0.03) -> bool:
    return bool((actual - expected).norm() <= tolerance * expected.norm())
