"""Parameter shapes for the benchmarks."""

import torch
from torch import nn

WIDTH = 768
_MATRICES = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]
_VECTORS = [(3 * WIDTH,), (4 * WIDTH,), *[(WIDTH,)] * 6]
GPT2_LAYER = _MATRICES + _VECTORS
GPT2_EMBEDDING = (50257, WIDTH)


def with_gradients(shapes: list[tuple[int, ...]], device: str = "cpu") -> list[nn.Parameter]:
    params = [nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params
