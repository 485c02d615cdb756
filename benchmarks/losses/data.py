"""The suite's data sets. The two large ones are read from Debian's packages, or from the folder in ``$LOSS_DATA``."""

import gzip
import os
from functools import cache
from pathlib import Path

import torch
from shakespeare import CHARACTERS, TEXT
from torch import Tensor

PRETRAINED = "EleutherAI/pythia-14m"
VOCABULARY = 2048  # of the pretrained model's tokens. Its whole table would be nine tenths of the work


def _unzipped(path: str, package: str) -> Tensor:
    file = Path(os.environ.get("LOSS_DATA", Path(path).parent), Path(path).name)
    if not file.exists():
        raise FileNotFoundError(f"{file} is missing. Run `apt-get install {package}`, or set LOSS_DATA to its folder.")
    return torch.frombuffer(bytearray(gzip.decompress(file.read_bytes())), dtype=torch.uint8)


def _by_frequency(symbols: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Numbers for the symbols, with the rare ones sharing the last, and the ``count`` commonest symbols."""
    order = symbols.bincount().argsort(descending=True, stable=True)
    numbers = order.argsort().clamp(max=count - 1).to(torch.int16)
    return torch.cat([numbers[part.long()] for part in symbols.split(1 << 22)]), order[:count]


@cache
def shakespeare() -> Tensor:
    """The example's text, as numbers of characters."""
    return torch.frombuffer(bytearray(TEXT.read_bytes()), dtype=torch.uint8).unique(return_inverse=True)[1]


@cache
def dictionary() -> Tensor:
    """The GNU Collaborative International Dictionary of English (40 MB, GPL), as numbers of characters."""
    return _by_frequency(_unzipped("/usr/share/dictd/gcide.dict.dz", "dict-gcide"), CHARACTERS)[0]


@cache
def shakespeare_tokens() -> tuple[Tensor, Tensor]:
    """The example's text as numbers of tokens, and the pretrained model's token for each number."""
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(PRETRAINED)(TEXT.read_text(), verbose=False).input_ids
    return _by_frequency(torch.tensor(tokens), VOCABULARY)


@cache
def fashion_mnist(part: str) -> tuple[Tensor, Tensor]:
    """Zalando's images (MIT licence) with pixels from -1 to 1, and their labels. ``part`` is "train" or "t10k"."""
    images, labels = (
        _unzipped(f"/usr/share/datasets/fashion-mnist/{part}-{name}-ubyte.gz", "dataset-fashion-mnist")
        for name in ("images-idx3", "labels-idx1")
    )
    return images[16:].view(-1, 1, 28, 28) / 127.5 - 1, labels[8:]
