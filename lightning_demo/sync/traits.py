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

from lightning_demo.sync.params import ENGINE_ATTRIBUTE, Group, tensors_of
from lightning_demo.torch_patches import collectives_begun

_STEPS = 10  # RAdam takes SGD's steps for its first five
_MOST_PERSISTENCE = 0.95
_GRADIENT_SIZE, _DECAY, _NEGLIGIBLE_DECAY = 0.01, 1e-3, 1e-12
_SHAPES = {0: (256,), 1: (256,), 2: (16, 16)}  # by the number of dimensions; any more make a convolution's


class Traits(NamedTuple):
    """Of one parameter group. The defaults are safe for any optimizer."""

    is_linear: bool = True  # its step grows with the gradient, as SGD's does
    memory: float = 0.0  # what a gradient adds to all later steps, over what it adds to the next
    is_adam: bool = False  # it takes Adam's steps
    decay: float = 0.0  # a step shrinks the weights by this times lr times weight_decay, whatever the gradient
    is_elementwise: bool = False  # it divides each element by the size of that element's gradients
    is_sign: bool = False  # all elements of a step have one size, as under Lion
    rounds: bool = True  # a step below the weights' resolution is lost
    resolution: float = 0.0  # of 16-bit weights, relative to their size
    weight_copies: frozenset[str] = frozenset()  # state from which it writes the weights, such as an fp32 master


class CommunicatingOptimizerError(TypeError):
    """The optimizer's own step runs collectives."""


def traits_of(optimizer: Any, groups: Sequence[Group]) -> list[Traits]:
    """Raises whatever a copy of the optimizer raises. The optimizer and the random generators are left as they are."""
    known: dict[str, Traits] = {}

    def of_group(group: Group) -> Traits:
        settings = {name: value for name, value in group.items() if name not in ("params", "param_names")}
        params = [param for param in group["params"] if param.is_floating_point()]
        params = [param for param in params if param.requires_grad] or params  # a frozen group may be thawed
        kinds = {(min(param.ndim, 3), param.dtype): param for param in sorted(params, key=Tensor.numel, reverse=True)}
        if settings.get("weight_decay"):  # not zero, at which LAMB turns into Adam
            settings["weight_decay"] = _NEGLIGIBLE_DECAY
        key = repr((list(kinds), [each for each in settings.items() if each[0] not in ("lr", "initial_lr")]))
        if key not in known:
            known[key] = _common([_try_out(optimizer, settings, param) for param in kinds.values()])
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


def _try_out(optimizer: Any, settings: Group, param: Tensor) -> Traits:
    """An optimizer that cannot be built from groups, or that knows its parameters' shapes, is copied instead."""
    try:
        return _Trial(optimizer, settings, param, is_copied=False).traits()
    except Exception:  # a class that we know nothing of can fail in any way
        return _Trial(optimizer, settings, param, is_copied=True).traits()


def _common(found: Sequence[Traits]) -> Traits:
    """An optimizer may treat a group's vectors and matrices differently."""
    if not found:
        return Traits()
    return Traits(
        is_linear=any(each.is_linear for each in found),
        memory=min(each.memory for each in found),
        is_adam=all(each.is_adam for each in found),
        is_sign=any(each.is_sign for each in found),
        decay=min(each.decay for each in found),
        is_elementwise=all(each.is_elementwise for each in found),
        rounds=all(each.rounds for each in found),
        resolution=max(each.resolution for each in found),
        weight_copies=frozenset().union(*(each.weight_copies for each in found)),
    )


class _Trial:
    """Copies of an optimizer with one group's settings, each on one small parameter."""

    def __init__(self, optimizer: Any, settings: Group, param: Tensor, is_copied: bool) -> None:
        self._optimizer, self._dtype, self._settings = optimizer, param.dtype, dict(settings)
        self._original = param if is_copied else None
        lr = settings.get("lr")
        if lr is not None:
            # A warm-up starts from zero, and a small rate would be lost in the rounding of the weights.
            self._settings["lr"] = lr * 0 + max(float(settings.get("initial_lr", lr)), 1e-3)
        shape = param.shape if is_copied else _SHAPES.get(param.ndim, (8, 8, 2, 2))
        generator = torch.Generator().manual_seed(0)
        drawn = torch.randn(1 + _STEPS, *shape, generator=generator, dtype=torch.float32, device="cpu").to(param.device)
        self._weights, self._gradients = 0.1 * drawn[0], _GRADIENT_SIZE * drawn[1:]

    def traits(self) -> Traits:
        gradients, steps = self._gradients, self._steps(self._gradients)
        is_16_bit = self._dtype.itemsize == 2
        large, factors = gradients / _GRADIENT_SIZE, 1 + 7 * (self._weights > 0)  # so that no eps matters
        return Traits(
            is_linear=bool(self._steps(8 * gradients)[-1].norm() > 4 * steps[-1].norm()),
            memory=self._memory(steps),
            is_adam=self._is_adam(steps),
            is_sign=bool(steps[-1].abs().std() < 0.1 * steps[-1].abs().mean()),
            decay=self._decay(steps),
            is_elementwise=_is_close(self._steps(factors * large)[-1], self._steps(large)[-1], 0.1),
            rounds=not is_16_bit or self._rounds(),
            resolution=torch.finfo(self._dtype).eps * is_16_bit,
            weight_copies=self._weight_copies(),
        )

    def _memory(self, steps: Tensor) -> float:
        """From what becomes of the last three steps when the first of their gradients changes its sign."""
        gradients = self._gradients.clone()
        gradients[-3] *= -1
        changes = (self._steps(gradients) - steps)[-3:]
        first, second, third = (float((each * changes[0]).sum()) for each in changes)
        if second <= 0.03 * first:
            return 0.0
        return float(f"{second / first / (1 - min(max(third / second, 0), _MOST_PERSISTENCE)):.2g}")

    def _rounds(self) -> bool:
        """Stochastic rounding, a master copy and Kahan's summation all let many small steps add up."""
        if self._settings.get("lr") is None:
            return False
        ones = torch.ones_like(self._gradients, dtype=self._dtype)
        small = self._settings["lr"] * 0 + torch.finfo(self._dtype).eps / 16
        twin, weights = self._twin(self._dtype, ones[0], lr=small)
        return not _run(twin, weights, ones).any()

    def _is_adam(self, steps: Tensor) -> bool:
        betas, lr = self._settings.get("betas"), self._settings.get("lr")
        if lr is None or not isinstance(betas, Sequence) or len(betas) != 2:
            return False

        weights, eps = torch.nn.Parameter(self._weights.clone()), self._settings.get("eps")
        settings = (float(lr), (float(betas[0]), float(betas[1])), eps if isinstance(eps, float) else 1e-8)
        adam = torch.optim.Adam([weights], *settings, maximize=bool(self._settings.get("maximize")))
        return _is_close(steps, _run(adam, weights, self._gradients))

    def _decay(self, steps: Tensor) -> float:
        if "weight_decay" not in self._settings or self._settings.get("lr") is None:
            return 0.0
        decayed = self._steps(self._gradients, weight_decay=_DECAY / float(self._settings["lr"]))
        weights, extra = self._weights - decayed.cumsum(dim=0) + decayed, decayed - steps
        share = float((extra[0] * weights[0]).sum() / weights[0].square().sum())
        is_decoupled = all(_is_close(more, share * each, 0.2) for more, each in zip(extra[:-2], weights, strict=False))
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

    def _twin(self, dtype: torch.dtype, start: Tensor | None = None, **changes: Any) -> tuple[Optimizer, Tensor]:
        weights = torch.nn.Parameter((self._weights if start is None else start).to(dtype, copy=True))
        group = {**copy.deepcopy(self._settings | changes), "params": [weights]}
        if self._original is None:
            twin = _built_like(self._optimizer, group)
        else:
            twin = _copy_of(self._optimizer, group, self._original)
        train = getattr(twin, "train", None)
        if callable(train):
            train()
        return twin, weights


def _built_like(optimizer: Any, group: Group) -> Optimizer:
    accepted = inspect.signature(type(optimizer)).parameters
    arguments = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    twin = type(optimizer)([group], **copy.deepcopy(arguments))
    # Some optimizers keep arguments in attributes rather than in the groups.
    vars(twin).update(each for each in vars(optimizer).items() if _is_setting(each[1]))
    return twin


def _copy_of(optimizer: Any, group: Group, original: Tensor) -> Optimizer:
    """The group's one parameter stands for ``original`` wherever the optimizer refers to it."""
    twin, (weights,) = object.__new__(type(optimizer)), group["params"]
    Optimizer.__init__(twin, [dict(group)], copy.deepcopy(optimizer.defaults))
    kept = [*tensors_of(optimizer.param_groups), *(each for each in vars(optimizer).values() if callable(each))]
    memo = {id(each): each for each in kept} | {id(original): weights, id(optimizer): twin}
    left_out = {*vars(twin), "step", "state_dict", "load_state_dict", ENGINE_ATTRIBUTE}
    vars(twin).update(
        copy.deepcopy({name: each for name, each in vars(optimizer).items() if name not in left_out}, memo)
    )
    # The constructor may have made the state. What steps have put there differs between workers and after a resume.
    twin.state[weights] = copy.deepcopy(optimizer.state.get(original, {}), memo)
    if twin.state[weights].get("step"):
        for value in filter(torch.is_tensor, twin.state[weights].values()):
            if value.shape == weights.shape and not _is_close(value.float(), original.detach().float(), 0.5):
                value.zero_()
        twin.state[weights]["step"] *= 0
    return twin


def _is_setting(value: object) -> bool:
    return isinstance(value, bool | int | float | str)


def _run(optimizer: Any, weights: Tensor, gradients: Tensor) -> Tensor:
    """What each step took off the weights."""
    history, parameter = [weights.detach().clone()], inspect.signature(optimizer.step).parameters.get("closure")
    closure = [lambda: weights.new_ones(())] if parameter and parameter.default is parameter.empty else []
    for gradient in gradients:
        weights.grad = gradient.to_sparse() if isinstance(optimizer, torch.optim.SparseAdam) else gradient.clone()
        optimizer.step(*closure)
        history.append(weights.detach().clone())
    return -torch.stack(history).float().diff(dim=0)


def _is_close(actual: Tensor, expected: Tensor, tolerance: float = 0.03) -> bool:
    return bool((actual - expected).norm() <= tolerance * expected.norm())
