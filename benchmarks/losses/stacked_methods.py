"""A step of each method, for one optimizer's parameters on stacked workers."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_demo.compression.tiling import Tiling
from lightning_demo.optim.demo.layout import codec_for
from lightning_demo.optim.demo.update import soft_sign_
from lightning_demo.optim.mtdao.rules import SECOND_MOMENT, WEIGHTS
from lightning_demo.optim.mtdao.wires import codec_of
from lightning_demo.options.mtdao import CHUNK
from losses.optimizers import rule_of
from losses.runs import Run
from losses.stacked_tiles import Bucket, Tiles, orthogonalized, transformed_


class Views(NamedTuple):
    """One parameter, with a leading dimension of workers."""

    weights: Tensor
    gradients: Tensor


class Stack:
    """Gives every worker the weights, and makes the parameters views of the first worker."""

    def __init__(self, run: Run, optimizer: Optimizer) -> None:
        self.optimizer, self.groups = optimizer, optimizer.param_groups
        params = [param for group in self.groups for param in group["params"]]
        self.shapes = [param.shape for param in params]
        self.weights = nn.utils.parameters_to_vector(params).detach().repeat(run.workers, 1)
        self.gradients = torch.empty_like(self.weights)
        self.views = dict(zip(params, map(Views, self.parts(self.weights), self.parts(self.gradients)), strict=True))
        for param, views in self.views.items():
            param.data, param.grad = views.weights[0], views.gradients[0]
        self._group_sizes = torch.tensor([sum(param.numel() for param in group["params"]) for group in self.groups])

    def coefficients(self, of: Callable[[dict[str, Any]], Sequence[float]]) -> Sequence[Tensor]:
        """The values of ``of(group)``, each shaped to broadcast over the weights."""
        table = torch.tensor([of(group) for group in self.groups]).T
        return (table if len(self.groups) == 1 else table.repeat_interleave(self._group_sizes, dim=1)).unbind()

    def parts(self, rows: Tensor) -> list[Tensor]:
        parts = rows.split([shape.numel() for shape in self.shapes], dim=1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True)]


class DDP(Stack):
    def step(self, number: int) -> None:
        self.optimizer.step()
        self.weights[1:] = self.weights[0].clone()


class DeMo(Stack):
    def __init__(self, run: Run, optimizer: Optimizer) -> None:
        super().__init__(run, optimizer)
        self._rule = rule_of(run, optimizer)
        options = self._rule.options
        self._tiles = Tiles(self.shapes, options.chunk, lambda tiling: codec_for(tiling, options).k)
        self._momenta = self._tiles.cut(torch.zeros_like(self.weights))
        self._second_moment = torch.zeros_like(self.weights)
        self._in_flight: tuple[Tensor, Tensor] | None = None

    def step(self, number: int) -> None:
        rule, gradients = self._rule, self.gradients
        if rule.has_second_moment:
            conditioning = rule.conditioning(self.groups[0])
            self._second_moment.mul_(conditioning.beta2).addcmul_(gradients, gradients, value=1 - conditioning.beta2)
            gradients *= self._second_moment.div(1 - conditioning.beta2**number).add_(conditioning.eps**2).rsqrt_()
        means = [self._exchange(*each, number) for each in self._tiles.cut(gradients).items()]
        if rule.update == "adam":
            means = [soft_sign_(tiles * len(gradients)) for tiles in means]
        mean = self._tiles.join(means)
        direction = mean if rule.update in ("identity", "adam") else mean.sign()
        for out, part in zip(self.parts(direction), self.parts(mean), strict=True) if rule.update == "muon" else ():
            if part.ndim == 3:
                scale = rule.muon_scale(self.groups[0], Tiling.of(part.shape[1:], rule.options.chunk))
                out.copy_(orthogonalized(part)).mul_(scale)
        step_size, decay = self.coefficients(rule.rates)
        update = (direction * -step_size, 1 - decay)
        if rule.options.overlap:
            update, self._in_flight = self._in_flight, update
        if update is not None:
            torch.addcmul(update[0], self.weights, update[1], out=self.weights)

    def _exchange(self, bucket: Bucket, tiles: Tensor, number: int) -> Tensor:
        rule, options, momentum = self._rule, self._rule.options, self._momenta[bucket].mul_(self._rule.beta)
        basis = bucket.basis(options.transform, number - 1)
        if options.transform == "random":
            sent = bucket.sent(transformed_(basis.forward_, momentum.add_(tiles).clone()), options.value_bits)
            momentum.sub_(transformed_(basis.inverse_, sent), alpha=rule.alpha)
            return sent.mean(dim=0, keepdim=True)
        sent = bucket.sent(momentum.add_(transformed_(basis.forward_, tiles)), options.value_bits)
        momentum.sub_(sent, alpha=rule.alpha)
        return transformed_(basis.inverse_, sent.mean(dim=0, keepdim=True))


class MTDAO(Stack):
    """The bases that stand in for AdamW and Muon."""

    def __init__(self, run: Run, optimizer: Optimizer) -> None:
        super().__init__(run, optimizer)
        self._rule = rule_of(run, optimizer)
        self._moments = {name: torch.zeros_like(self.weights) for name in (*self._rule.momenta, SECOND_MOMENT)}
        self._averaging = Averaging(self._rule, self, {**self._moments, WEIGHTS: self.weights})

    def step(self, number: int) -> None:
        self._step_alone(self.gradients, number)
        self._averaging.after_step(number)

    def _step_alone(self, gradients: Tensor, number: int) -> None:
        base, second_moment = self._rule.base, self._moments[SECOND_MOMENT]
        eps, signal = self._rule.eps(self.groups[0]), gradients
        *intakes, second_intake = self.coefficients(
            lambda group: [1 - self._rule.decay(name, group, number) for name in self._moments]
        )
        if base == "adopt":
            limit = (number - 1) ** 0.25
            signal = gradients.div(second_moment.sqrt().clamp_(min=eps)).clamp_(-limit, limit)
        second_moment.lerp_(gradients.square(), second_intake)
        if base == "adopt" and number == 1:
            return
        (step_size, decay, _), omegas = self.coefficients(self._rule.rates), self._rule.omegas
        update = signal * (1 - sum(omegas))
        for name, intake, omega in zip(self._rule.momenta, intakes, omegas, strict=True):
            update.add_(self._moments[name].lerp_(signal, intake), alpha=omega)
        if base == "adam":
            update /= second_moment.sqrt().add_(eps)
        for part in self.parts(update) if base == "muon" else ():
            matrices = part if part.ndim == 3 else part[:, None]
            matrices.copy_(orthogonalized(matrices)).mul_(self._rule.muon_scale(self.groups[0], *matrices.shape[1:]))
        self.weights.mul_(1 - decay).addcmul_(update, step_size, value=-1)


class Averaging:
    def __init__(self, rule: Any, stack: Stack, values: dict[str, Tensor]) -> None:
        self._rule, self._group, self._values = rule, stack.groups[0], values
        weights = values[WEIGHTS]
        self._anchor, self._outer_momentum = weights[0].clone(), torch.zeros_like(weights[0])
        self._sent: dict[str, Tensor] = {}
        self._sent_at = 0
        if self._rule.options.wire == "compressed":
            self._tiles = Tiles(stack.shapes, CHUNK, lambda tiling: codec_of(tiling, rule.options.topk).k)
            self._error = torch.zeros_like(weights)

    def after_step(self, number: int) -> None:
        due = self._rule.due(number)
        if self._sent and (due or number >= self._sent_at + self._rule.delay):
            self._land(number)
        if due:
            self._sent, self._sent_at = {name: self._values[name].clone() for name in due}, number
            if not self._rule.delay:
                self._land(number)

    def _land(self, number: int) -> None:
        for name, sent in self._sent.items():
            if name == WEIGHTS:
                target, survival = self._outer_step(sent - self._anchor), 1.0
            else:
                since = range(self._sent_at + 1, number + 1)
                target, survival = self._mean(sent), prod(self._rule.decay(name, self._group, n) for n in since)
            value = self._values[name].sub_(sent, alpha=survival).add_(target, alpha=survival)
            if name == SECOND_MOMENT:
                value.clamp_(min=0)
        self._sent = {}

    def _outer_step(self, changes: Tensor) -> Tensor:
        options = self._rule.options
        change = self._mean(self._compressed(changes) if options.wire == "compressed" else changes)
        if options.outer == "nesterov":
            self._outer_momentum.mul_(options.outer_momentum).add_(change)
            change.add_(self._outer_momentum, alpha=options.outer_momentum)
        return self._anchor.add_(change, alpha=self._rule.outer_lr)

    def _mean(self, terms: Tensor) -> Tensor:
        dtype = torch.bfloat16 if self._rule.options.wire == "bf16" else terms.dtype
        return terms.to(dtype).sum(dim=0).float() / len(terms)

    def _compressed(self, changes: Tensor) -> Tensor:
        self._error += changes
        tiles = []
        for bucket, each in self._tiles.cut(self._error).items():
            basis = bucket.basis("dct", 0)
            tiles.append(transformed_(basis.inverse_, bucket.sent(transformed_(basis.forward_, each), value_bits=1)))
        sent = self._tiles.join(tiles)
        self._error -= sent
        return sent


STACKS: dict[str, Any] = {"ddp": DDP, "demo": DeMo, "mtdao": MTDAO}
