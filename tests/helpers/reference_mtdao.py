"""MT-DAO's equations, plain and slow: all workers in one process, float64, and no buckets."""

import math
import statistics
from dataclasses import dataclass

import torch
from reference_demo import newton_schulz

from lightning_demo.ops.sketch import sketch


@dataclass
class Settings:
    base: str = "adam"
    betas: tuple = (0.999,)
    omegas: tuple = (0.9,)
    beta2: float = 0.999
    clip: float | None = None
    gain: float | None = 1.0
    momentum_warmup: float = 0.0
    weights_every: int = 3
    momenta_every: tuple = (2,)
    second_moment_every: int | str = 5
    period_warmup: int = 0
    outer: str = "average"
    outer_lr: float = 1.0
    outer_momentum: float = 0.9
    overlap: bool = False


class Worker:
    """One worker's copy of one parameter. Adam's moments are kept with their bias corrected."""

    def __init__(self, weight, settings):
        self.settings, self.count, self.changed = settings, 0, set()
        self.values = {name: torch.zeros_like(weight) for name in (*range(len(settings.betas)), "v")}
        self.values["x"] = weight.clone()
        self.survival = dict.fromkeys(self.values, 1.0)  # of each value since it was last sent

    def step(self, g, lr, weight_decay):
        s, values = self.settings, self.values
        self.count += 1
        self.changed = set(values)
        t, signal = self.count, g
        if s.base == "adopt":
            if t == 1:
                self._average("v", g**2, 0.0)
                return
            t -= 1
            signal = (g / values["v"].sqrt().clamp(min=1e-6)).clamp(-(t**0.25), t**0.25)
        for j, beta in enumerate(s.betas):
            if s.momentum_warmup:
                beta = min(beta, max(0.0, 1 - 1 / (s.momentum_warmup * t)))
            elif s.base == "adam":
                beta = (beta - beta**t) / (1 - beta**t)
            self._average(j, signal, beta)
        self._average("v", g**2, (s.beta2 - s.beta2**t) / (1 - s.beta2**t) if s.base == "adam" else s.beta2)
        update = (1 - sum(s.omegas)) * signal + sum(omega * values[j] for j, omega in enumerate(s.omegas))
        if s.base == "adam":
            update = update / (values["v"].sqrt() + 1e-8)
        if s.base == "muon" and update.numel():
            views = [update.reshape(math.prod(g.shape[:at]), -1) for at in range(g.ndim + 1)]
            squarest = min(views, key=lambda view: max(view.shape))
            update = 0.2 * math.sqrt(max(squarest.shape)) * newton_schulz(squarest).reshape(g.shape)
        gain, fan_in = s.gain, math.prod(g.shape[1:])
        if gain is None:
            gain = min(2, max(math.sqrt(max(s.momentum_warmup * self.count, 1)) / 5, 0.015 / (lr * math.sqrt(fan_in))))
        values["x"] = values["x"] - lr * (gain * update + weight_decay * values["x"])

    def _average(self, name, new, beta):
        self.values[name] = beta * self.values[name] + (1 - beta) * new
        self.survival[name] *= beta


class Reference:
    def __init__(self, weights, workers, settings):
        self.settings, self.steps = settings, 0
        self.anchors = [weight.detach().double().clone() for weight in weights]
        self.outer = [torch.zeros_like(anchor) for anchor in self.anchors]
        self.copies = [[Worker(anchor, settings) for _ in range(workers)] for anchor in self.anchors]
        self.periods = {**dict(enumerate(settings.momenta_every)), "x": settings.weights_every}
        if settings.base in ("adam", "adopt"):
            self.periods["v"] = settings.second_moment_every
        self.in_flight, self.lands_at = [], math.inf

    def weights(self, worker):
        return [copies[worker].values["x"] for copies in self.copies]

    def step(self, gradients, lr, weight_decay):
        """``gradients[worker][parameter]`` is a tensor or None."""
        self.steps += 1
        for worker, own in enumerate(gradients):
            norm = math.sqrt(sum(g.double().square().sum() for g in own if g is not None))
            scale = min(1.0, self.settings.clip / (norm + 1e-6)) if self.settings.clip else 1.0
            for copies, g in zip(self.copies, own, strict=True):
                if g is not None and math.isfinite(norm):
                    copies[worker].step(scale * g.double(), lr, weight_decay)

        periods = {name: period for name, period in self.periods.items() if period != "never"}
        due = [name for name, period in periods.items() if self.steps % period == 0]
        if self.steps < self.settings.period_warmup and "x" not in due:
            period = 1
            while 2 * period <= periods["x"] * self.steps / self.settings.period_warmup:
                period *= 2
            due += ["x"] * (self.steps % period == 0)
        if due or self.steps >= self.lands_at:
            self._land()
        if due:
            self.in_flight = [self._send(index, name) for index in range(len(self.copies)) for name in due]
            self.lands_at = self.steps + max(min(periods.values()) // 4, 1)
        if not self.settings.overlap:
            self._land()

    def agree(self):
        """An extra averaging. It leaves the anchor, so the outer step still sees the whole period's change."""
        self._land()
        for copies in self.copies:
            mean = sum(copy.values["x"] for copy in copies) / len(copies)
            for copy in copies:
                copy.values["x"] = mean

    def _send(self, index, name):
        copies = self.copies[index]
        users = [copy.values[name] for copy in copies if name in copy.changed]
        for copy in copies:
            copy.changed.discard(name)
            copy.survival[name] = 1.0
        return index, name, [copy.values[name] for copy in copies], users

    def _land(self):
        s = self.settings
        for index, name, sent, users in self.in_flight:
            if not users:
                continue
            target = sum(users) / len(users)
            if name == "x":
                gradient = self.anchors[index] - sum(sent) / len(sent)
                if s.outer == "nesterov":
                    self.outer[index] = s.outer_momentum * self.outer[index] + gradient
                    gradient = gradient + s.outer_momentum * self.outer[index]
                target = self.anchors[index] = self.anchors[index] - s.outer_lr * gradient
            for copy, then in zip(self.copies[index], sent, strict=True):
                copy.values[name] = copy.values[name] + copy.survival[name] * (target - then)
        self.in_flight = []


class DefaultReference:
    """The measured period and gain, for gradients that are all there and finite. Only the random map is borrowed."""

    def __init__(self, weights, workers):
        self.settings = Settings(momentum_warmup=0.1)
        self.anchors = [weight.detach().double().clone() for weight in weights]
        self.copies = [[Worker(anchor, self.settings) for _ in range(workers)] for anchor in self.anchors]
        self.workers, self.steps, self.weights_at, self.moments_at = workers, 0, 0, 0
        self.target, self.differ, self.trial = 1.0, False, 12
        self.own = self.mean = self.persistence = self.spread = self.count = 0
        self.deviations = None

    weights = Reference.weights

    def step(self, gradients, lr, weight_decay):
        self.steps += 1
        log_norms = [math.log(math.sqrt(sum(g.double().square().sum() for g in own))) for own in gradients]
        if self.steps == self.weights_at + 1:
            self.first = log_norms
            self.sketches = torch.stack([sketch(own, 127, 0, torch.device("cpu")) for own in gradients]).double()
        if self.differ or self.steps <= self.trial:
            gradients = [[sum(each) / self.workers for each in zip(*gradients, strict=True)]] * self.workers
        for worker, own in enumerate(gradients):
            for copies, g in zip(self.copies, own, strict=True):
                copies[worker].step(g.double(), lr, weight_decay)
        if self.steps < self.weights_at + (period := int(self.target)):
            return

        stride = statistics.mean(map(self._stride, range(self.workers))) if period == 1 else 0
        self._average("x")
        self.anchors, self.weights_at = self.weights(0), self.steps
        if self.steps >= self.moments_at + min(8 * period, max(self.steps // 8, 1)):
            self._average(0)
            self._average("v")
            self.moments_at = self.steps
        if not self.differ:
            self._compare()
        if not self.differ and self.steps >= 12:
            self._choose(statistics.mean(log_norms) - statistics.mean(self.first), stride)

    def _stride(self, worker):
        pairs = [(x, anchor) for x, anchor in zip(self.weights(worker), self.anchors, strict=True) if x.numel()]
        shares = [min(float((x - anchor).norm() / x.norm()), 1) for x, anchor in pairs]
        return sum(share * x.numel() for share, (x, _) in zip(shares, pairs, strict=True)) / sum(
            x.numel() for x, _ in pairs
        )

    def _average(self, name):
        for copies in self.copies:
            mean = sum(copy.values[name] for copy in copies) / self.workers
            for copy in copies:
                copy.values[name] = mean

    def _compare(self):
        self.count += 1
        self.own = 0.9 * self.own + float(self.sketches.square().sum()) / self.workers
        self.mean = 0.9 * self.mean + float(self.sketches.mean(dim=0).square().sum())
        before, self.deviations = self.deviations, (self.sketches - self.sketches.mean(dim=0)).flatten()
        cosine = 0 if before is None else float(torch.cosine_similarity(before, self.deviations, dim=0))
        self.persistence += (cosine - self.persistence) / min(self.count, 64)
        self.spread += (statistics.stdev(self.first) - self.spread) / min(self.count, 64)

    def _choose(self, growth, stride):
        t, persistence = self.steps, max(self.persistence - 0.5 / math.sqrt(min(self.count, 64)), 0)
        if persistence > 0.2 or self.spread > 0.6:
            for copy in (copy for copies in self.copies for copy in copies):
                copy.values["v"] = copy.values["v"] / self.settings.gain**2
            self.differ, self.target, self.settings.gain = True, 8, 1.0
            return
        excess = min(self.own / self.mean, self.workers)
        self.settings.gain = math.sqrt(1 + (excess - 1) * (1 - 0.999 ** (t - self.trial)) / (1 - 0.999**t))
        allowed = max(0.12 * (excess / self.workers) ** 2 * min(max(0.1 * t / 15, 1), 2), 0.02)
        self.target *= math.exp(min(max(1.5 * (allowed - growth - 2 * persistence), -0.7), 0.7))
        self.target = 1.0 if stride > 0.04 else max(min(self.target, t / 8, 64), 1.0)
        self.trial += t == self.trial and stride > 0.04
