"""A step of each method, for stacked runs that differ only in their coefficients."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from lightning_demo.compression.tiling import Tiling
from lightning_demo.optim.demo import rules as demo
from lightning_demo.optim.demo.layout import codec_for
from lightning_demo.optim.demo.update import soft_sign_
from lightning_demo.optim.mtdao import rules as mtdao
from lightning_demo.optim.mtdao.rules import SECOND_MOMENT, WEIGHTS
from lightning_demo.optim.mtdao.wires import codec_of
from lightning_demo.options.mtdao import CHUNK
from losses.optimizers import optimizers_for, rule_of
from losses.runs import Run
from losses.stacked_tiles import Bucket, Tiles, orthogonalized, transformed_


class Member:
    """A run with its model and optimizers. Members of one ``kind`` share a stack."""

    def __init__(self, run: Run, model: nn.Module) -> None:
        self.run, self.model, self.optimizers = run, model, optimizers_for(model, run)
        self.groups, self.kind = self.optimizers[0].param_groups, (run.method,)
        if run.method != "ddp":
            (optimizer,) = self.optimizers
            self.rule = rule_of(run, optimizer)
            self.kind = (run.method, run.optimizer, *STACKS[run.method].shared_by(self.rule))

    def move_into(self, weights: Tensor, gradients: Tensor) -> None:
        """Give every worker the weights, and make the model a view of the first worker."""
        params = list(self.model.parameters())
        sizes = [param.numel() for param in params]
        weights[:] = nn.utils.parameters_to_vector(params).detach()
        for param, own, gradient in zip(params, weights[0].split(sizes), gradients[0].split(sizes), strict=True):
            param.data, param.grad = own.view_as(param), gradient.view_as(param)


class Stack:
    def __init__(self, members: Sequence[Member], weights: Tensor, gradients: Tensor) -> None:
        self.members, self.weights, self.gradients = members, weights, gradients
        params = list(members[0].model.parameters())
        self.shapes = [param.shape for param in params]
        groups = {param: index for index, group in enumerate(members[0].groups) for param in group["params"]}
        self._group_of = torch.cat([torch.full((param.numel(),), groups.get(param, 0)) for param in params])

    def coefficients(self, of: Callable[[Any, dict[str, Any]], Sequence[float]]) -> Sequence[Tensor]:
        """The values of ``of(rule, group)``, each shaped to broadcast over the weights."""
        values = torch.tensor([[of(member.rule, group) for group in member.groups] for member in self.members])
        table = values.permute(2, 0, 1)[:, :, None]
        return (table if table.shape[-1] == 1 else table[..., self._group_of]).unbind()

    def matrices(self, rows: Tensor) -> list[Tensor]:
        parts = rows.split([shape.numel() for shape in self.shapes], dim=-1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, self.shapes, strict=True) if len(shape) == 2]


def clipped_(gradients: Tensor) -> Tensor:
    return gradients.mul_((1 / (gradients.norm(dim=-1, keepdim=True) + 1e-6)).clamp_(max=1))


class DDP(Stack):
    def step(self, number: int) -> None:
        self.gradients[:, 0] = clipped_(self.gradients.mean(dim=1))
        for member in self.members:
            for optimizer in member.optimizers:
                optimizer.step()
        self.weights[:, 1:] = self.weights[:, :1].clone()


class DeMo(Stack):
    @staticmethod
    def shared_by(rule: demo.Rule) -> tuple[Any, ...]:
        names = ("topk", "vector_topk", "chunk", "transform", "value_bits", "overlap", "preset")
        return rule.update, *(getattr(rule.options, name) for name in names)

    def __init__(self, members: Sequence[Member], weights: Tensor, gradients: Tensor) -> None:
        super().__init__(members, weights, gradients)
        self._rule = members[0].rule
        options = self._rule.options
        self._tiles = Tiles(self.shapes, options.chunk, lambda tiling: codec_for(tiling, options).k, weights)
        self._momenta, self._second_moment = self._tiles.cut(torch.zeros_like(weights)), torch.zeros_like(weights)
        decays = torch.tensor([[member.rule.beta, member.rule.alpha] for member in members])
        self._beta, self._alpha = decays.T[..., None, None, None, None]
        self._in_flight: tuple[Tensor, Tensor] | None = None

    def step(self, number: int) -> None:
        gradients = clipped_(self.gradients)
        if self._rule.has_second_moment:
            conditioning = self._rule.conditioning(self.members[0].groups[0])
            self._second_moment.mul_(conditioning.beta2).addcmul_(gradients, gradients, value=1 - conditioning.beta2)
            gradients *= self._second_moment.div(1 - conditioning.beta2**number).add_(conditioning.eps**2).rsqrt_()
        means = [self._exchange(*each, number) for each in self._tiles.cut(gradients).items()]
        if self._rule.update == "adam":
            means = [soft_sign_(tiles * gradients.shape[1]) for tiles in means]
        mean = self._tiles.join(means)
        direction = mean if self._rule.update in ("identity", "adam") else mean.sign()
        if self._rule.update == "muon":
            for out, matrices in zip(self.matrices(direction), self.matrices(mean), strict=True):
                scale = self._rule.muon_scale({}, Tiling.of(matrices.shape[-2:], self._rule.options.chunk))
                out.copy_(orthogonalized(matrices)).mul_(scale)
        step_size, decay = self.coefficients(lambda rule, group: rule.rates(group))
        update = (direction * -step_size, 1 - decay)
        if self._rule.options.overlap:
            update, self._in_flight = self._in_flight, update
        if update is not None:
            torch.addcmul(update[0], self.weights, update[1], out=self.weights)

    def _exchange(self, bucket: Bucket, tiles: Tensor, number: int) -> Tensor:
        options, momentum = self._rule.options, self._momenta[bucket]
        basis = bucket.basis(options.transform, number - 1, tiles.device)
        if options.transform == "random":
            torch.addcmul(tiles, momentum, self._beta, out=momentum)
            sent = bucket.sent(transformed_(basis.forward_, momentum.clone()), options.value_bits)
            momentum.addcmul_(transformed_(basis.inverse_, sent), self._alpha, value=-1)
            return sent.mean(dim=1, keepdim=True)
        torch.addcmul(transformed_(basis.forward_, tiles), momentum, self._beta, out=momentum)
        sent = bucket.sent(momentum, options.value_bits)
        momentum.addcmul_(sent, self._alpha, value=-1)
        return transformed_(basis.inverse_, sent.mean(dim=1, keepdim=True))


class MTDAO(Stack):
    """The bases that stand in for AdamW."""

    @staticmethod
    def shared_by(rule: mtdao.Rule) -> tuple[Any, ...]:
        return rule.base, rule.momenta

    def __init__(self, members: Sequence[Member], weights: Tensor, gradients: Tensor) -> None:
        super().__init__(members, weights, gradients)
        self._rule = members[0].rule
        self._moments = {name: torch.zeros_like(weights) for name in (*self._rule.momenta, SECOND_MOMENT)}
        self._averagings = [
            Averaging(member, {name: each[row] for name, each in {**self._moments, WEIGHTS: weights}.items()})
            for row, member in enumerate(members)
        ]

    def step(self, number: int) -> None:
        self._step_alone(clipped_(self.gradients), number)
        for averaging in self._averagings:
            averaging.after_step(number)

    def _step_alone(self, gradients: Tensor, number: int) -> None:
        base, second_moment = self._rule.base, self._moments[SECOND_MOMENT]
        eps, signal = self._rule.eps(self.members[0].groups[0]), gradients
        *intakes, second_intake = self.coefficients(
            lambda rule, group: [1 - rule.decay(name, group, number) for name in self._moments]
        )
        if base == "adopt":
            limit = (number - 1) ** 0.25
            signal = gradients.div(second_moment.sqrt().clamp_(min=eps)).clamp_(-limit, limit)
        second_moment.lerp_(gradients.square(), second_intake)
        if base == "adopt" and number == 1:
            return
        step_size, decay, *omegas = self.coefficients(lambda rule, group: (*rule.rates(group)[:2], *rule.omegas))
        update = signal * (1 - sum(omegas))
        for name, intake, omega in zip(self._rule.momenta, intakes, omegas, strict=True):
            update.addcmul_(self._moments[name].lerp_(signal, intake), omega)
        if base == "adam":
            update /= second_moment.sqrt().add_(eps)
        self.weights.mul_(1 - decay).addcmul_(update, step_size, value=-1)


class Averaging:
    """Of one run's workers."""

    def __init__(self, member: Member, values: dict[str, Tensor]) -> None:
        self._rule, self._group, self._values = member.rule, member.groups[0], values
        weights = values[WEIGHTS]
        self._anchor, self._outer_momentum = weights[0].clone(), torch.zeros_like(weights[0])
        self._sent: dict[str, Tensor] = {}
        self._sent_at = 0
        if self._rule.options.wire == "compressed":
            shapes, topk = [param.shape for param in member.model.parameters()], self._rule.options.topk
            self._tiles = Tiles(shapes, CHUNK, lambda tiling: codec_of(tiling, topk).k, weights)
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
            basis = bucket.basis("dct", 0, changes.device)
            tiles.append(transformed_(basis.inverse_, bucket.sent(transformed_(basis.forward_, each), value_bits=1)))
        sent = self._tiles.join(tiles)
        self._error -= sent
        return sent


STACKS: dict[str, Any] = {"ddp": DDP, "demo": DeMo, "mtdao": MTDAO}
