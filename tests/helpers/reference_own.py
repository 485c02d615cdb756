"""DeMo on the steps of the script's own optimizer, plain and slow: one parameter, all workers, float64."""

import torch
from reference_demo import Reference, shared_divisors


class OwnReference(Reference):
    """``build(params)`` makes a worker's optimizer. The caller says what the product has to find out about it.

    ``beta2`` is the decay of the second moment that is shared, or None for an optimizer that divides by none.
    """

    def __init__(self, weight, workers, build, *, memory, decay, beta2, eps=1e-30, **settings):
        super().__init__(weight, workers, update="own", beta=1, alpha=1, transform="identity", **settings)
        self.memory, self.decay, self.beta2, self.eps = memory, decay, beta2, eps
        self.params = [torch.nn.Parameter(self.weight.reshape(self.shape).clone()) for _ in range(workers)]
        self.optimizers = [build([param]) for param in self.params]

    @torch.no_grad()
    def step(self, gradients):
        self.steps += 1
        sent, moments = [], []
        for worker, (param, gradient) in enumerate(zip(self.params, gradients, strict=True)):
            param.copy_(self.weight.reshape(self.shape))
            param.grad = gradient.double()
            self.optimizers[worker].step()
            step = self.gain * ((1 - self.decay) * self.weight - param.reshape(self.weight.shape))
            if self.beta2 is not None:
                self.second_moment[worker].lerp_(param.grad.reshape(step.shape) ** 2, 1 - self.beta2)
                moments.append(own := self.second_moment[worker] / (1 - self.beta2**self.steps))
                step *= (own.sqrt() + self.eps) / (self.divisors[worker](own).sqrt() + self.eps)
            limit = 2 if self.beta2 is None else None
            sent.append(self.send(worker, self.padded(step), min(self.memory, self.lag), limit))
        self.weight = (1 - self.decay) * self.weight - (sum(sent) / self.workers)[
            : self.tiling.rows, : self.tiling.cols
        ]
        if moments and self.shares_moments_now():
            self.divisors = shared_divisors(moments)
