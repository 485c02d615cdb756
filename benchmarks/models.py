"""Parameter shapes for the benchmarks."""

import torch
from torch import nn

Shapes = list[tuple[int, ...]]


def gpt2_layer(width: int) -> Shapes:
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return [*matrices, (3 * width,), (4 * width,), *[(width,)] * 6]


def gpt2(width: int, layers: int) -> Shapes:
    return [(50257, width), (1024, width), *gpt2_layer(width) * layers, (width,), (width,)]


WIDTH = 768
GPT2_LAYER = gpt2_layer(WIDTH)
GPT2_EMBEDDING = (50257, WIDTH)
MODELS = {"tiny": gpt2_layer(64), "28M": GPT2_LAYER * 4, "124M": gpt2(WIDTH, 12), "1B": gpt2(2048, 18)}


def with_gradients(shapes: Shapes, device: str = "cpu") -> list[nn.Parameter]:
    params = [nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params
