"""Choosing, among the figures that a script logs, the one to judge its model by."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

_HELD_OUT = re.compile("val|valid|validation|eval|evaluation|dev|test|heldout|holdout")
_LOSS = re.compile(".*loss|nll|ce|xent")
_LOWER_IS_BETTER = re.compile("ppl|perplexity|bpc|bpb|err|error|r?mse|mae|wer|cer|fid")
_HIGHER_IS_BETTER = re.compile(r"acc\d*|accuracy|f1|auc|auroc|map|m?iou|dice|bleu|rouge.?|psnr|ssim|r2|ndcg|recall")


class Metric(NamedTuple):
    name: str
    value: float
    is_maximized: bool


def held_out(logged: Mapping[str, Any]) -> dict[str, Any]:
    """
    >>> held_out({"eval/loss": 1, "train_loss": 2, "value_loss": 3, "valLoss": 4})
    {'eval/loss': 1, 'valLoss': 4}
    """
    return {name: value for name, value in logged.items() if _has_word(name, _HELD_OUT)}


def choose_metric(logged: Mapping[str, Any], monitored: Mapping[str, str]) -> Metric | None:
    """A loss, or else one that the script monitors with a mode of "min" or "max", or else one of a well-known name.

    >>> choose_metric({"val_acc": 0.5, "val_kl_loss": 1, "val_loss": 2}, {"val_acc": "max"})
    Metric(name='val_loss', value=2.0, is_maximized=False)
    >>> choose_metric({"val_acc": 0.5, "score": 3}, {"score": "min"}), choose_metric({"score": 3}, {})
    (Metric(name='score', value=3.0, is_maximized=False), None)
    >>> choose_metric({"val/acc1": 0.5, "val/loss": "text"}, {})
    Metric(name='val/acc1', value=0.5, is_maximized=True)
    """
    names = sorted(logged, key=lambda name: (len(name), name))  # a total has a shorter name than its parts
    candidates = [
        *((name, False) for name in names if _has_word(name, _LOSS)),
        *((name, monitored[name] == "max") for name in names if name in monitored),
        *((name, False) for name in names if _has_word(name, _LOWER_IS_BETTER)),
        *((name, True) for name in names if _has_word(name, _HIGHER_IS_BETTER)),
    ]
    for name, is_maximized in candidates:
        with suppress(TypeError, ValueError, RuntimeError):  # it is not one number
            return Metric(name, float(logged[name]), is_maximized)
    return None


def _has_word(name: str, pattern: re.Pattern[str]) -> bool:
    words = re.findall("[A-Z]+[a-z0-9]*|[a-z0-9]+", str(name))
    return any(pattern.fullmatch(word.lower()) for word in words)
