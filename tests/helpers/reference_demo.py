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


def damped(matrix):
    """Half of the top singular component is taken out, by one round of power iteration. The norm and the zeros stay."""
    if not matrix.any():
        return matrix
    left = matrix @ matrix.sum(dim=0)
    left = left / left.norm().clamp(min=1e-18)
    result = matrix - 0.5 * torch.outer(left, left @ matrix) * (matrix != 0)
    return result * matrix.norm() / result.norm()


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
        overlap=False,
        exchange="all_gather",
        is_hidden=False,
    ):
        self.__dict__.update(locals())
        self.overshoot = 1 + 0.5 * (1 - topk / chunk**2) if update == "own" and not overlap else 1
        self.lengthening = 1 + 0.08 * (1 - topk / chunk**2) if beta < 1 else 1
        self.tiling = tiling = Tiling.of(weight.shape, chunk)
        self.shape = weight.shape
        self.weight = weight.detach().double().reshape(tiling.rows, tiling.cols).clone()
        padded = (workers, tiling.bands * tiling.height, tiling.tiles_per_band * tiling.width)
        self.momentum = torch.zeros(padded, dtype=torch.float64)
        self.second_moment = torch.zeros_like(self.momentum)
        self.owners_error = torch.zeros_like(self.momentum[0])
        self.trusted = torch.ones(padded[1:], dtype=torch.bool)
        self.counts = [0] * workers
        self.steps = 0

    def result(self):
        trusted = self.trusted[: self.tiling.rows, : self.tiling.cols]
        return self.weight.reshape(self.shape), trusted.reshape(self.shape)

    def step(self, gradients, lr, weight_decay, beta2=0.99, eps=1e-8):
        """``gradients`` has a tensor for each worker, or None for one that sits this step out."""
        self.steps += 1
        if all(gradient is None for gradient in gradients):
            return
        sent = []
        for worker, gradient in enumerate(gradients):
            if gradient is None:
                continue
            g = self.padded(gradient)
            self.counts[worker] += 1
            if self.update == "local_muon" and self.is_hidden:
                self.second_moment[worker] = first_moment = 0.6 * self.second_moment[worker] + 0.4 * g
                for tile in self.tiles():
                    direction = newton_schulz(first_moment[tile]) * (g[tile] != 0)
                    g[tile] = direction * g[tile].count_nonzero().sqrt() / direction.norm()
                g = lr * self.gain * self.lengthening * 0.92 * g
            elif self.update in ("adam", "local_muon"):
                self.second_moment[worker] = beta2 * self.second_moment[worker] + (1 - beta2) * g**2
                g = g / (self.second_moment[worker] / (1 - beta2 ** self.counts[worker]) + eps**2).sqrt()
                for tile in self.tiles() if self.tiling.rows > 1 else ():
                    g[tile] = damped(g[tile])
                g = lr * self.gain * self.lengthening * g
            sent.append(self.send(worker, g))
        mean = sum(sent) / self.workers
        mean = self.two_hops(mean) if self.exchange == "two_hops" else mean
        direction = self._direction(mean, max(each.abs().max() for each in sent))
        step_size = 1 if self.update in ("adam", "local_muon") else lr
        self.weight = (1 - lr * weight_decay) * self.weight - step_size * direction

    def two_hops(self, mean):
        """A tile's owner adds the mean to what it has left out so far, and compresses that four times over."""
        left = basis(self.transform, self.tiling.height, None)
        right = basis(self.transform, self.tiling.width, None)
        self.owners_error += mean
        sent = torch.zeros_like(mean)
        for tile in [*self.tiles()] * 4:
            part = left.T @ self._keep(4 * left @ self.owners_error[tile] @ right.T, tile) @ right / 4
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

    def send(self, worker, g):
        """Add to the worker's momentum, and take out what it sends."""
        left = basis(self.transform, self.tiling.height, 2 * self.steps - 2)
        right = basis(self.transform, self.tiling.width, 2 * self.steps - 1)
        momentum, sent = self.beta * self.momentum[worker] + g, torch.zeros_like(g)
        for tile in self.tiles():
            sent[tile] = self.overshoot * left.T @ self._keep(left @ momentum[tile] @ right.T, tile) @ right
        self.momentum[worker] = momentum - self.alpha * sent
        return sent

    def _keep(self, coefficients, tile):
        flat = coefficients.flatten()
        if self.tiling.rows > 1:
            k = self.topk * len(flat) / self.chunk**2
        else:
            for_each_chunk = self.topk if self.preset == "paper" else max(round(8 * self.topk / self.chunk), 1)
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
