"""MT-DAO's equations, plain and slow: all workers in one process, float64, and no buckets."""

import math
from dataclasses import dataclass

import torch
from reference_demo import newton_schulz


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
