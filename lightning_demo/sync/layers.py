"""What the models say of their parameters, which an optimizer does not know: which belong to hidden layers."""

from collections import Counter
from weakref import WeakSet

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_models: "WeakSet[nn.Module]" = WeakSet()  # not their parameters, which torch cannot swap under a weak reference


def note_model(model: nn.Module) -> None:
    _models.add(model)


def classified_parameters() -> dict[Tensor, bool]:
    """Whether each parameter of the noted models is the matrix of a hidden layer."""
    result: dict[Tensor, bool] = {}
    for model in _models:
        hidden = _hidden_in(model)
        result |= {param: param in hidden and result.get(param, True) for param in model.parameters()}
    return result


def is_matrix(param: Tensor) -> bool:
    return not is_lazy(param) and sum(side > 1 for side in param.shape) > 1


def _hidden_in(model: nn.Module) -> set[Tensor]:
    """A matrix is hidden unless it is an embedding, a learnt table, the head, or a first layer that reads the input."""
    modules = list(model.modules())
    kinds = Counter(map(type, modules))
    outer: set[Tensor] = {param for each in modules if isinstance(each, _EMBEDDINGS) for param in each.parameters()}
    # A table of positions is a bare parameter of the model. Layers name theirs weights, or repeat, as experts do.
    weights: list[Tensor] = [
        param
        for each in modules
        for name, param in each.named_parameters(recurse=False)
        if is_matrix(param) and ("weight" in name or kinds[type(each)] > 1)
    ]
    head = _declared_head(modules)
    outer |= set(weights[-1:] if head is None else head.parameters()) | set(weights[:1])
    return set(weights) - outer


def _declared_head(modules: list[nn.Module]) -> nn.Module | None:
    """transformers' models say which it is."""
    heads = (each.get_output_embeddings() for each in modules if hasattr(each, "get_output_embeddings"))  # type: ignore[operator]
    return next((head for head in heads if isinstance(head, nn.Module)), None)
