"""What the models say of their parameters, which an optimizer does not know: which belong to hidden layers."""

from collections import Counter

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakTensorKeyDictionary

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_is_hidden = WeakTensorKeyDictionary()


def is_hidden(param: Tensor) -> bool | None:
    """None unless a noted model holds it."""
    return _is_hidden.get(param)


def is_matrix(param: Tensor) -> bool:
    return not is_lazy(param) and sum(side > 1 for side in param.shape) > 1


def note_model(model: nn.Module) -> None:
    """A matrix is hidden unless it is an embedding, a learnt table, the head, or a first layer that reads the input."""
    modules = list(model.modules())
    kinds = Counter(map(type, modules))
    outer = {param for each in modules if isinstance(each, _EMBEDDINGS) for param in each.parameters()}
    # A table of positions is a bare parameter of the model. Layers name theirs weights, or repeat, as experts do.
    weights = [
        param
        for each in modules
        for name, param in each.named_parameters(recurse=False)
        if is_matrix(param) and ("weight" in name or kinds[type(each)] > 1)
    ]
    head = _declared_head(modules)
    outer |= set(weights[-1:] if head is None else head.parameters()) | set(weights[:1])
    hidden = set(weights) - outer
    for param in model.parameters():
        _is_hidden[param] = param in hidden


def _declared_head(modules: list[nn.Module]) -> nn.Module | None:
    """transformers' models say which it is."""
    heads = (each.get_output_embeddings() for each in modules if hasattr(each, "get_output_embeddings"))  # type: ignore[operator]
    return next((head for head in heads if isinstance(head, nn.Module)), None)
