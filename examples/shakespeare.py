"""The text and the small character-level GPT that the examples train."""

import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

TEXT = Path(__file__).parent / "data" / "tinyshakespeare.txt"
CONTEXT = 64
CHARACTERS = 65


def load_windows(count: int, seed: int) -> tuple[TensorDataset, TensorDataset]:
    """``count`` random windows of the first nine tenths for training, and all of the last tenth for validation."""
    text = torch.frombuffer(bytearray(TEXT.read_text().encode()), dtype=torch.uint8)
    codes = text.unique(return_inverse=True)[1]
    train, validation = codes.tensor_split([len(codes) * 9 // 10])
    starts = torch.randint(len(train) - CONTEXT, (count,), generator=torch.Generator().manual_seed(seed))
    return (
        TensorDataset(train.unfold(0, CONTEXT + 1, 1)[starts]),
        TensorDataset(validation.unfold(0, CONTEXT + 1, CONTEXT)),
    )


def warm_up_and_decay(step: int, steps: int) -> float:
    """The learning rate's factor: 50 steps up, then a cosine down to a tenth."""
    return min((step + 1) / 50, 0.1 + 0.45 * (1 + math.cos(math.pi * step / steps)))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    """Maps windows of text to the loss of predicting each next character."""

    def __init__(self, width: int = 128, layers: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.characters = nn.Embedding(CHARACTERS, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, CHARACTERS))
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, windows: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.characters(windows[:, :-1]) + self.positions.weight))
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
