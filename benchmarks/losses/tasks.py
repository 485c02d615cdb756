"""The suite's tasks. An example is a row of a tensor, and a model maps a batch of rows to its loss."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from itertools import pairwise

import torch
from shakespeare import GPT
from torch import Tensor, nn
from torch.nn import functional as F

from losses import data
from losses.runs import Run, Scores


class Task(ABC):
    held_out_rows = 4096

    def model(self, run: Run) -> nn.Module:
        torch.manual_seed(run.seed)
        return self._build(run).to(run.device)

    def batches(self, run: Run) -> Callable[[int, int], Tensor]:
        """The batch of a step and a worker. A step's examples do not depend on the number of workers."""
        examples, generator = self.examples(run)[0], torch.Generator().manual_seed(run.seed)
        part = len(examples) // run.workers if run.split else len(examples)
        drawn = torch.randint(part, (run.steps, run.workers, run.batch), generator=generator)
        return lambda step, worker: examples[drawn[step, worker] + part * worker * run.split].to(run.device)

    def lr_factor(self, step: int, steps: int) -> float:
        """Up over the first tenth of the run, and then down to zero."""
        return min(10 * (step + 1) / steps, (1 - step / steps) / 0.9, 1)

    def scores(self, model: nn.Module, run: Run) -> Scores:
        rows = self.examples(run)[1]
        count = self.held_out_rows if run.steps > 32 else 16 * run.steps  # a few steps only try the harness out
        rows = rows[:: max(len(rows) // count, 1)][:count].to(run.device)
        return {"loss": float(sum(model(batch) * len(batch) for batch in rows.split(128)) / len(rows))}

    @abstractmethod
    def _build(self, run: Run) -> nn.Module: ...

    @abstractmethod
    def examples(self, run: Run) -> tuple[Tensor, Tensor]:
        """The training set, with like examples side by side, and the held-out set."""


def _windows(text: Tensor, context: int) -> tuple[Tensor, Tensor]:
    train, held_out = text.tensor_split([len(text) * 9 // 10])
    return train.unfold(0, context + 1, 1), held_out.unfold(0, context + 1, context)


class Characters(GPT):
    def __init__(self, run: Run) -> None:
        super().__init__(run.width, run.layers, heads=run.width // 32)
        self.positions = nn.Embedding(run.context, run.width)
        nn.init.normal_(self.positions.weight, std=0.02)

    def forward(self, windows: Tensor) -> Tensor:
        return super().forward(windows.long())


class LanguageModelling(Task):
    """The example's GPT, from scratch."""

    def __init__(self, text: Callable[[], Tensor]) -> None:
        self._text = text

    def _build(self, run: Run) -> nn.Module:
        return Characters(run)

    def examples(self, run: Run) -> tuple[Tensor, Tensor]:
        return _windows(self._text(), run.context)


class ConvNet(nn.Module):
    """A row of its batch is 14 x 14 pixels and a label."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, stride in ((1, 16, 1), (16, 32, 2), (32, 64, 2)):
            layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.GroupNorm(4, outputs), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, rows: Tensor) -> Tensor:
        return F.cross_entropy(self.layers(rows[:, :-1].view(-1, 1, 14, 14)), rows[:, -1].long())


class Classification(Task):
    """Fashion-MNIST at half its size."""

    held_out_rows = 10000  # all of them, as they are sorted by label

    def _build(self, run: Run) -> nn.Module:
        return ConvNet()

    def examples(self, run: Run) -> tuple[Tensor, Tensor]:
        return _labelled("train"), _labelled("t10k")


@cache
def _labelled(part: str) -> Tensor:
    images, labels = data.fashion_mnist(part)
    return torch.column_stack([F.avg_pool2d(images, 2).flatten(1), labels])[labels.argsort(stable=True)]


def _dense(*widths: int) -> nn.Sequential:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*layers[:-1])


class Classifier(nn.Module):
    """A dense network on the ConvNet's rows. ``weights`` has a factor on the loss for each class."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.layers = _dense(196, 128, 128, 10)
        self.register_buffer("weights", weights / weights.mean(), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        labels = rows[:, -1].long()
        return (F.cross_entropy(self.layers(rows[:, :-1]), labels, reduction="none") * self.weights[labels]).mean()


class DenseClassification(Classification):
    def __init__(self, weights: Tensor) -> None:
        self._weights = weights

    def _build(self, run: Run) -> nn.Module:
        return Classifier(self._weights)


class Regressor(nn.Module):
    """A row of its batch is an input and then a target."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.inputs, self.layers = widths[0], _dense(*widths)

    def forward(self, rows: Tensor) -> Tensor:
        return F.mse_loss(self.layers(rows[:, : self.inputs]), rows[:, self.inputs :])


class Denoising(Task):
    """A diffusion model that predicts the noise in Fashion-MNIST's images, at 8 x 8 pixels."""

    def _build(self, run: Run) -> nn.Module:
        return Regressor(128, 256, 256, 64)

    def examples(self, run: Run) -> tuple[Tensor, Tensor]:
        return _noised("train", copies=4), _noised("t10k", copies=1)


@cache
def _noised(part: str, copies: int) -> Tensor:
    images = F.adaptive_avg_pool2d(data.fashion_mnist(part)[0], 8).flatten(1).repeat(copies, 1)
    generator = torch.Generator().manual_seed(copies)
    time, noise = 1.5 * torch.rand(len(images), 1, generator=generator), torch.randn(images.shape, generator=generator)
    return torch.cat([time.cos() * images + time.sin() * noise, (time * torch.arange(64) / 4).cos(), noise], dim=1)


class Regression(Task):
    """The targets come from a network whose weights are near the model's first ones, as in a gentle fine-tune."""

    def _build(self, run: Run) -> nn.Module:
        return copy.deepcopy(_regression()[0])

    def examples(self, run: Run) -> tuple[Tensor, Tensor]:
        return _regression()[1].split([1 << 17, 4096])


@cache
@torch.no_grad()
def _regression() -> tuple[nn.Module, Tensor]:
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(0)
        student, inputs = Regressor(128, 256, 128), torch.randn((1 << 17) + 4096, 128)
        teacher = copy.deepcopy(student)
        for param in teacher.parameters():
            param += 0.005 * torch.randn_like(param)
        return student, torch.cat([inputs, teacher.layers(inputs) + 0.02 * torch.randn_like(inputs)], dim=1)


class RareCosts(Task):
    """One example in fifty has a large cost. The held-out targets are the expected costs, which have no such noise."""

    def _build(self, run: Run) -> nn.Module:
        return Regressor(32, 128, 128, 1)

    def examples(self, run: Run) -> tuple[Tensor, Tensor]:
        return _costs()


@cache
def _costs() -> tuple[Tensor, Tensor]:
    generator, chance = torch.Generator().manual_seed(0), 0.02
    inputs = torch.randn((1 << 18) + 4096, 32, generator=generator)
    expected = F.softplus(inputs[:, :4].sum(dim=1, keepdim=True))
    costs = expected / chance * (torch.rand(expected.shape, generator=generator) < chance)
    return torch.cat([inputs, costs], dim=1)[:-4096], torch.cat([inputs, expected], dim=1)[-4096:]


_USERS, _ITEMS = 6000, 2000


class Factors(nn.Module):
    """Matrix factorisation. A row of its batch is a user, an item, and 1 for a click."""

    def __init__(self) -> None:
        super().__init__()
        self.users, self.items, self.biases = (
            nn.Embedding(_USERS, 16),
            nn.Embedding(_ITEMS, 16),
            nn.Embedding(_ITEMS, 1),
        )
        for table in self.children():
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, rows: Tensor) -> Tensor:
        users, items, clicks = rows.unbind(1)
        logits = torch.linalg.vecdot(self.users(users), self.items(items)) + self.biases(items).squeeze(1)
        return F.binary_cross_entropy_with_logits(logits, clicks.float())


class Recommendation(Task):
    """Made-up clicks. A few users and items have most of them, so most rows of the tables seldom get a gradient."""

    def _build(self, run: Run) -> nn.Module:
        return Factors()

    def examples(self, run: Run) -> tuple[Tensor, Tensor]:
        return _clicks().split([1 << 20, 4096])


@cache
def _clicks() -> Tensor:
    generator, count = torch.Generator().manual_seed(0), (1 << 20) + 4096
    chosen, traits = [], []
    for size in (_USERS, _ITEMS):
        popularity = 1 / (10 + torch.randperm(size, generator=generator))
        chosen.append(popularity.multinomial(count, replacement=True, generator=generator))
        traits.append(torch.randn(size, 4, generator=generator)[chosen[-1]])
    clicks = torch.sigmoid(1.5 * torch.linalg.vecdot(*traits)).bernoulli(generator=generator)
    return torch.column_stack([*chosen, clicks.long()])


class Adapter(nn.Module):
    """A frozen layer plus a product of rank 8, as in LoRA (arXiv 2106.09685)."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        outputs, inputs = layer.weight.shape
        self.layer, self.down, self.up = layer, nn.Linear(inputs, 8, bias=False), nn.Linear(8, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x) + self.up(self.down(x))


class Pretrained(nn.Module):
    def __init__(self, adapters: bool = False) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        whole = AutoModelForCausalLM.from_pretrained(data.PRETRAINED).float().train()
        kept, self.body = data.shakespeare_tokens()[1], whole.base_model
        self.body.set_input_embeddings(nn.Embedding.from_pretrained(whole.get_input_embeddings().weight[kept], False))
        self.head = nn.Parameter(whole.get_output_embeddings().weight[kept].detach())
        self.requires_grad_(not adapters)
        for attention in (block.attention for block in self.body.layers) if adapters else ():
            attention.query_key_value, attention.dense = Adapter(attention.query_key_value), Adapter(attention.dense)

    def token_losses(self, windows: Tensor) -> Tensor:
        logits = F.linear(self.body(windows[:, :-1].long(), use_cache=False).last_hidden_state, self.head)
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten().long(), reduction="none").view(
            len(windows), -1
        )

    def forward(self, windows: Tensor) -> Tensor:
        return self.token_losses(windows).mean()


class FineTuning(Task):
    """The pretrained model on the example's text."""

    held_out_rows = 1024

    def __init__(self, adapters: bool) -> None:
        self._adapters = adapters

    def _build(self, run: Run) -> nn.Module:
        return Pretrained(self._adapters)

    def examples(self, run: Run) -> tuple[Tensor, Tensor]:
        return _windows(data.shakespeare_tokens()[0], run.context)


class DirectPreference(nn.Module):
    """DPO (arXiv 2305.18290). A window of text is preferred to the same with its two middle tokens swapped."""

    def __init__(self) -> None:
        super().__init__()
        self.policy = Pretrained()
        self.reference = copy.deepcopy(self.policy).requires_grad_(False)

    def forward(self, chosen: Tensor) -> Tensor:
        rejected, middle = chosen.clone(), chosen.shape[1] // 2
        rejected[:, [middle, middle + 1]] = chosen[:, [middle + 1, middle]]
        both = torch.cat([chosen, rejected])
        rewards = (self.reference.token_losses(both) - self.policy.token_losses(both)).sum(dim=1).view(2, -1)
        return -F.logsigmoid(0.1 * (rewards[0] - rewards[1])).mean()


class Preference(FineTuning):
    def _build(self, run: Run) -> nn.Module:
        return DirectPreference()


TASKS: dict[str, Task] = {
    "shakespeare": LanguageModelling(data.shakespeare),
    "transformer": LanguageModelling(data.dictionary),
    "convnet": Classification(),
    "classifier": DenseClassification(weights=torch.ones(10)),
    "weighted": DenseClassification(weights=torch.logspace(0, 1, 10)),
    "costs": RareCosts(),
    "recommender": Recommendation(),
    "denoising": Denoising(),
    "regression": Regression(),
    "full": FineTuning(adapters=False),
    "lora": FineTuning(adapters=True),
    "preference": Preference(adapters=False),
}
