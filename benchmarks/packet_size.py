"""How many times smaller than bf16 gradients a packet is, header included: the papers' payload ratio.

The last column is the defaults for a worker of 8 ranks, each of which sends a header and a padded share.
"""

import argparse
import math
import sys
from pathlib import Path

import torch
from models import GPT2_EMBEDDING, GPT2_LAYER

from lightning_demo.methods.demo.plan import PacketLayout
from lightning_demo.methods.demo.rules import DeMoRule
from lightning_demo.options import DeMoOptions
from lightning_demo.sync.params import ParamSet

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from shakespeare import GPT

MODELS = {
    "GPT-2 layers": GPT2_LAYER * 4,
    "50257x768 embedding": [GPT2_EMBEDDING],
    "1009x769 matrix": [(1009, 769)],
    "example GPT, 256 wide, 4 layers": [param.shape for param in GPT(width=256, layers=4).parameters()],
    "example GPT": [param.shape for param in GPT().parameters()],
}
VARIANTS = {"defaults": {}, "topk=32": {"topk": 32}, "topk=8": {"topk": 8}, "paper": {"preset": "paper"}}


def packet_bytes(params: list[torch.Tensor], ranks: int = 1, **options: object) -> int:
    return PacketLayout(
        ParamSet([{"params": params}]), DeMoRule(DeMoOptions.from_keywords(options)), ranks
    ).worker_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="The first model only.")
    models = list(MODELS.items())[: 1 if parser.parse_args().quick else None]
    print(f"{'':<32}{'parameters':>12}" + "".join(f"{name:>10}" for name in [*VARIANTS, "8 ranks"]))
    for name, shapes in models:
        params = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
        count = sum(map(math.prod, shapes))
        ratios = [2 * count / packet_bytes(params, **options) for options in VARIANTS.values()]
        ratios.append(2 * count / packet_bytes(params, ranks=8))
        print(f"{name:<32}{count:>12,}" + "".join(f"{ratio:>9.1f}x" for ratio in ratios))


if __name__ == "__main__":
    main()
