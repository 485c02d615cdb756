"""The models and their data. A model maps a batch to its loss."""

from abc import ABC, abstractmethod
from functools import cache

import torch
from shakespeare import CONTEXT, GPT, TEXT, load_windows, warm_up_and_decay
from torch import Tensor, nn
from torch.nn import functional as F

from losses.runs import Run, Scores


class Task(ABC):
    def model(self, run: Run) -> nn.Module:
        torch.manual_seed(run.seed)
        return self._build(run)

    def draws(self, run: Run) -> Tensor:
        """Rows of :meth:`examples`, shaped (steps, workers, batch)."""
        count, generator = len(self.examples()), torch.Generator().manual_seed(run.seed)
        part = count // run.workers if run.split else count
        drawn = torch.randint(part, (run.steps, run.workers, run.batch), generator=generator)
        return drawn + part * torch.arange(run.workers)[:, None] if run.split else drawn

    def lr_factor(self, step: int, steps: int) -> float:
        return min(10 * (step + 1) / steps, 1 - step / steps)

    @abstractmethod
    def _build(self, run: Run) -> nn.Module: ...

    @abstractmethod
    def examples(self) -> Tensor:
        """The training set, with like examples side by side."""

    @abstractmethod
    def scores(self, model: nn.Module, run: Run) -> Scores: ...


class Characters(Task):
    """The example."""

    def _build(self, run: Run) -> nn.Module:
        return GPT(run.width, run.layers, heads=run.width // 32)

    def lr_factor(self, step: int, steps: int) -> float:
        return warm_up_and_decay(step, steps)

    def examples(self) -> Tensor:
        return _characters()[0].unfold(0, CONTEXT + 1, 1)

    def scores(self, model: nn.Module, run: Run) -> Scores:
        # A run of a few steps only tries the harness out.
        windows = _characters()[1][: 10 * run.steps]
        return {"loss": float(sum(model(batch) * len(batch) for batch in windows.split(256)) / len(windows))}


@cache
def _characters() -> tuple[Tensor, Tensor]:
    codes = torch.frombuffer(bytearray(TEXT.read_bytes()), dtype=torch.uint8).unique(return_inverse=True)[1]
    return codes[: len(codes) * 9 // 10], load_windows(0, seed=0)[1].tensors[0]


class ConvNet(nn.Module):
    """A row of its batch is 64 pixels and a label."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, stride in ((1, 32, 1), (32, 64, 2), (64, 128, 2)):
            layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))

    def logits(self, rows: Tensor) -> Tensor:
        return self.layers(rows[:, :-1].view(-1, 1, 8, 8) / 16)

    def forward(self, rows: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(rows), rows[:, -1].long())


class Digits(Task):
    """scikit-learn's 1,797 digits, of which the last 597 are for validation."""

    def _build(self, run: Run) -> nn.Module:
        return ConvNet()

    def examples(self) -> Tensor:
        train = _digits()[:1200]
        return train[train[:, -1].argsort(stable=True)]

    def scores(self, model: nn.Module, run: Run) -> Scores:
        rows = _digits()[1200:]
        right = model.logits(rows).argmax(dim=1) == rows[:, -1]
        return {"loss": float(model(rows)), "accuracy": float(right.float().mean())}


@cache
def _digits() -> Tensor:
    from sklearn.datasets import load_digits

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    return torch.column_stack([pixels, labels]).float()


class Adapter(nn.Module):
    """A frozen layer plus a product of rank 8, as in LoRA (arXiv 2106.09685)."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        inputs, outputs = layer.weight.shape
        self.layer, self.down, self.up = layer, nn.Linear(inputs, 8, bias=False), nn.Linear(8, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x) + self.up(self.down(x))


class Pretrained(nn.Module):
    def __init__(self, adapters: bool) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.gpt2 = AutoModelForCausalLM.from_pretrained(FineTune.NAME).requires_grad_(not adapters).train()
        for block in self.gpt2.transformer.h if adapters else ():
            block.attn.c_attn, block.attn.c_proj = Adapter(block.attn.c_attn), Adapter(block.attn.c_proj)

    def token_losses(self, windows: Tensor) -> Tensor:
        logits = self.gpt2(windows[:, :-1], use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten(), reduction="none")

    def forward(self, windows: Tensor) -> Tensor:
        return self.token_losses(windows).mean()


class FineTune(Task):
    """distilgpt2 on the example's text. ``rare_loss`` is over the tokens that no training batch held."""

    NAME = "distilbert/distilgpt2"

    def __init__(self, adapters: bool) -> None:
        self._adapters = adapters

    def _build(self, run: Run) -> nn.Module:
        return Pretrained(self._adapters)

    def examples(self) -> Tensor:
        return _tokens()[0].unfold(0, CONTEXT + 1, 1)

    def scores(self, model: nn.Module, run: Run) -> Scores:
        windows = _tokens()[1].unfold(0, CONTEXT + 1, 8 * CONTEXT)
        losses = torch.cat([model.token_losses(batch) for batch in windows.split(8)])
        is_rare = ~torch.isin(windows[:, 1:].flatten(), self.examples()[self.draws(run)])
        return {"loss": float(losses.mean()), "rare_loss": float(losses[is_rare].mean())}


@cache
def _tokens() -> tuple[Tensor, ...]:
    from transformers import AutoTokenizer

    tokens = torch.tensor(AutoTokenizer.from_pretrained(FineTune.NAME)(TEXT.read_text(), verbose=False).input_ids)
    return tokens.tensor_split([len(tokens) * 9 // 10])


TASKS: dict[str, Task] = {
    "gpt": Characters(),
    "digits": Digits(),
    "distilgpt2": FineTune(adapters=False),
    "adapters": FineTune(adapters=True),
}
