"""DeMo on the changes of the script's own optimizer, plain and slow: one parameter, all workers, float64."""

import torch
from reference_demo import Reference, damped


class OwnReference(Reference):
    """``build(params)`` makes a worker's optimizer. The caller says what the product has to find out about it."""

    def __init__(self, weight, workers, build, *, keep, decay, overshoot=0.5, **settings):
        super().__init__(weight, workers, update="own", beta=1, alpha=1, transform="identity", **settings)
        self.keep, self.decay, self.overshoot = keep, decay, 1 + overshoot * (1 - self.topk / self.chunk**2)
        self.params = [torch.nn.Parameter(weight.detach().double().clone()) for _ in range(workers)]
        self.optimizers = [build([param]) for param in self.params]

    @torch.no_grad()
    def step(self, gradients):
        self.steps += 1
        rows, cols = self.tiling.rows, self.tiling.cols
        sent = []
        for worker, (param, gradient) in enumerate(zip(self.params, gradients, strict=True)):
            before, param.grad = param.clone(), gradient.double()
            self.optimizers[worker].step()
            change = ((1 - self.decay) * before - param).reshape(rows, cols)
            change = self.gain * (damped(change) if rows > 1 else change)
            sent.append(self.send(worker, self.padded(change))[:rows, :cols].reshape(self.shape))
            # A worker's weights include the share `keep` of what it has not sent.
            param.copy_((1 - self.decay) * (before - self.keep * change.reshape(self.shape)) + self.keep * sent[-1])
        for param in self.params:
            param -= sum(sent) / self.workers
