"""DeMo's equations, plain and slow: all workers in one process, float64, one tile at a time.

The momentum stays in the parameter's own domain, as in the paper, and nothing is packed.
"""

import math

import torch

from lightning_demo.compression.tiling import Tiling
from lightning_demo.compression.transforms import random_orthogonal

# Closer to a tie than this, fp32 may decide the other way. The result is then not compared.
DOUBT = 2e-6


def basis(transform, size, seed):
    if transform == "identity" or size == 1:
        return torch.eye(size, dtype=torch.float64)
    if transform == "random":
        return random_orthogonal(size, seed)
    rows = [
        [math.sqrt((2 if k else 1) / size) * math.cos(math.pi * k * (2 * n + 1) / (2 * size)) for n in range(size)]
        for k in range(size)
    ]
    return torch.tensor(rows, dtype=torch.float64)


def newton_schulz(matrix):
    x = matrix / matrix.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x - 4.775 * gram @ x + 2.0315 * gram @ gram @ x
    return x


def shared_divisors(moments):
    """For each worker, a function from its later second moments to those that it divides by. The wire is bf16."""
    workers = len(moments)
    marginals = [[each.mean(dim=dim).bfloat16().double() for dim in (0, 1)] for each in moments]
    cols, rows = (_mean_in_bf16([each[side] for each in marginals]) for side in (0, 1))
    common = torch.outer(rows, cols / cols.mean().clamp(min=1e-37))

    def for_worker(own):
        pairs = zip(own, (cols, rows), strict=True)
        spread = math.exp(6 * sum(((a - b).abs() / (a + b).clamp(min=1e-37)).mean() for a, b in pairs))
        return lambda moment: common.clamp(moment / min(spread, 4 * workers), moment * spread)

    return list(map(for_worker, marginals))


def row_factors(first_moments, second_moments, gain, step):
    """What each row's shared second moment is multiplied by. The moments are without their bias."""
    rows, cols = first_moments[0].shape
    factors = torch.ones(rows, 1, dtype=torch.float64)
    for row in range(rows):
        sizes = [each[row].square().mean().sqrt() * each[row, (row + step) % cols].sign() for each in first_moments]
        first, second = (_mean_in_bf16(each) for each in (sizes, [each[row].mean() for each in second_moments]))
        factors[row] = max(gain**2 * min(first**2 / max(second, 1e-37), 1), 1)
    return factors


def _mean_in_bf16(values):
    return (sum(each.bfloat16().double() for each in values) / len(values)).bfloat16().double()


class Reference:
    """One parameter. ``trusted`` marks the elements that no near-tie has touched."""

    def __init__(
        self,
        weight,
        workers,
        *,
        topk,
        chunk,
        beta,
        alpha,
        update,
        transform,
        value_bits,
        preset=None,
        gain=1,
        overlap=False,  # it only delays the result
        exchange="all_gather",
        is_hidden=False,
    ):
        self.__dict__.update(locals())
        self.sends_steps = update in ("adam", "local_muon", "own")
        self.lag = 9 / 7 * (chunk / math.sqrt(topk) - 1)
        self.divisors, self.row_factors = [lambda moment: moment] * workers, 1
        self.tiling = tiling = Tiling.of(weight.shape, chunk)
        self.shape = weight.shape
        self.weight = weight.detach().double().reshape(tiling.rows, tiling.cols).clone()
        padded = (workers, tiling.bands * tiling.height, tiling.tiles_per_band * tiling.width)
        self.momentum = torch.zeros(padded, dtype=torch.float64)
        self.first_moment, self.second_moment = torch.zeros(2, workers, tiling.rows, tiling.cols, dtype=torch.float64)
        self.owners_error = torch.zeros_like(self.momentum[0])
        self.trusted = torch.ones(padded[1:], dtype=torch.bool)
        self.counts = [0] * workers
        self.steps = 0

    def result(self):
        trusted = self.trusted[: self.tiling.rows, : self.tiling.cols]
        return self.weight.reshape(self.shape), trusted.reshape(self.shape)

    def step(self, gradients, lr, weight_decay, beta2=0.99, eps=1e-8, beta1=0.9, measured_gain=None):
        """``gradients`` has a tensor for each worker, or None for one that sits this step out."""
        self.steps += 1
        self.gain = measured_gain or self.gain
        if any(gradient is not None for gradient in gradients):
            self._step(gradients, lr, weight_decay, beta1, beta2, eps)
        if self.update in ("adam", "local_muon") and self.shares_moments_now():
            seconds = self._without_bias(self.second_moment, beta2)
            self.divisors = shared_divisors(seconds)
            if measured_gain:
                self.row_factors = row_factors(
                    self._without_bias(self.first_moment, beta1), seconds, self.gain, self.steps - 1
                )

    def _without_bias(self, moments, beta):
        return [each / (1 - beta**count if count else 1) for each, count in zip(moments, self.counts, strict=True)]

    def shares_moments_now(self):
        return self.workers > 1 and (self.steps % 64 == 0 or self.steps in (2, 3, 4, 6, 9, 13, 19, 28, 42, 94))

    def _step(self, gradients, lr, weight_decay, beta1, beta2, eps):
        sent = []
        for worker, gradient in enumerate(gradients):
            if gradient is None:
                continue
            g, lead = gradient.double().reshape(self.weight.shape), 0
            self.counts[worker] += 1
            if self.update == "local_muon" and self.is_hidden:
                self.first_moment[worker] = 0.6 * self.first_moment[worker] + 0.4 * g
                g, first_moment = self.padded(g), self.padded(self.first_moment[worker])
                for tile in self.tiles():
                    direction = newton_schulz(first_moment[tile]) * (g[tile] != 0)
                    g[tile] = direction * g[tile].count_nonzero().sqrt() / direction.norm()
                g = lr * self.gain * g[: self.tiling.rows, : self.tiling.cols]
            elif self.update in ("adam", "local_muon"):
                self.first_moment[worker] = beta1 * self.first_moment[worker] + (1 - beta1) * g
                self.second_moment[worker] = beta2 * self.second_moment[worker] + (1 - beta2) * g**2
                first = self.first_moment[worker] / (1 - beta1 ** self.counts[worker])
                second = self.divisors[worker](self.second_moment[worker] / (1 - beta2 ** self.counts[worker]))
                g = lr * self.gain * first / ((second * self.row_factors).sqrt() + eps)
                lead = min(beta1 / (1 - beta1), self.lag)
            sent.append(self.send(worker, self.padded(g), lead))
        mean = sum(sent) / self.workers
        mean = self.two_hops(mean) if self.exchange == "two_hops" else mean
        direction = self._direction(mean, max(each.abs().max() for each in sent))
        step_size = 1 if self.update in ("adam", "local_muon") else lr
        self.weight = (1 - lr * weight_decay) * self.weight - step_size * direction

    def two_hops(self, mean):
        """A tile's owner adds the mean to what it has left out so far, and compresses that three times over."""
        left = basis(self.transform, self.tiling.height, None)
        right = basis(self.transform, self.tiling.width, None)
        self.owners_error += mean
        sent = torch.zeros_like(mean)
        for tile in [*self.tiles()] * 3:
            part = left.T @ self._keep(3 * left @ self.owners_error[tile] @ right.T, tile) @ right / 3
            self.owners_error[tile] -= part
            sent[tile] += part
        return sent

    def padded(self, tensor):
        result = torch.zeros_like(self.momentum[0])
        result[: self.tiling.rows, : self.tiling.cols] = tensor.reshape(self.tiling.rows, self.tiling.cols)
        return result

    def tiles(self):
        for top in range(0, self.tiling.rows, self.tiling.height):
            for start in range(0, self.tiling.cols, self.tiling.width):
                yield slice(top, top + self.tiling.height), slice(start, start + self.tiling.width)

    def send(self, worker, g, lead=0, lead_limit=None):
        """Add to the worker's buffer, and take out what it sends."""
        left = basis(self.transform, self.tiling.height, 2 * self.steps - 2)
        right = basis(self.transform, self.tiling.width, 2 * self.steps - 1)
        momentum, sent = self.beta * self.momentum[worker] + g, torch.zeros_like(g)
        for tile in self.tiles():
            limit = math.inf if lead_limit is None else lead_limit * momentum[tile].square().mean().sqrt()
            wanted = momentum[tile] + (lead * g[tile]).clamp(-limit, limit)
            sent[tile] = left.T @ self._keep(left @ wanted @ right.T, tile) @ right
        self.momentum[worker] = momentum - self.alpha * sent
        return sent

    def _keep(self, coefficients, tile):
        flat = coefficients.flatten()
        if self.tiling.rows > 1:
            k = self.topk * len(flat) / self.chunk**2
        else:
            density = 16 if self.sends_steps else 8
            for_each_chunk = self.topk if self.preset == "paper" else max(round(density * self.topk / self.chunk), 1)
            k = min(for_each_chunk, self.chunk) * len(flat) / self.chunk
        k = max(round(k), 1)
        sizes, order = flat.abs().sort(descending=True)
        if k < len(flat) and sizes[k - 1] - sizes[k] < DOUBT * sizes[0] < sizes[k - 1]:
            self.trusted[tile] = False
        values = flat[order[:k]]
        if self.value_bits == 1:
            values = values.sign() * self._quantize(sizes[:k], tile)
        return torch.zeros_like(flat).index_put((order[:k],), values).view_as(coefficients)

    def _quantize(self, sizes, tile):
        """Hand out k pulses one by one, each to the highest bidder, and fit their height."""
        pulses = torch.zeros_like(sizes)
        for _ in sizes:
            last_bid, winner = (sizes / (2 * pulses + 1)).max(dim=0)
            pulses[winner] += 1
        height = sizes @ pulses / (pulses @ pulses)
        near_tie = last_bid - (sizes / (2 * pulses + 1)).max() < DOUBT * sizes[0]
        if near_tie or (height * (1 - DOUBT)).bfloat16() != (height * (1 + DOUBT)).bfloat16():
            self.trusted[tile] = False
        return pulses * height.bfloat16().double()

    def _direction(self, mean, largest_sent):
        rows, cols = self.tiling.rows, self.tiling.cols
        if self.update in ("identity", "adam", "local_muon"):
            return mean[:rows, :cols]
        if self.update == "muon" and rows > 1:
            self.trusted &= self.trusted.all()
            return newton_schulz(mean[:rows, :cols]) * (1 if self.preset == "paper" else math.sqrt(max(rows, cols)))
        if self.transform != "identity":  # there, zeros are exact
            self.trusted &= mean.abs() > DOUBT * largest_sent
        return mean[:rows, :cols].sign()
