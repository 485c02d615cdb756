"""Having the model hold the workers' last agreed weights, while this worker's own are set aside."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from lightning_demo.ops.reductions import checksum
from lightning_demo.ops.stash import Stash
from lightning_demo.sync.params import Param
from lightning_demo.torch_patches import version_of


class AgreedWeights:
    """The values are copied, as scripts, FSDP2 and cuDNN keep views of a parameter's memory."""

    def __init__(self) -> None:
        self._stash = Stash[Tensor]()
        self._versions: dict[Tensor, int] = {}  # of the parameters that are shown

    @property
    def are_shown(self) -> bool:
        return bool(self._versions)

    def show(self, anchors: Mapping[Param, Tensor], has_drifted: bool) -> None:
        for param, anchor in anchors.items():
            self._versions[param.tensor] = version_of(param.tensor)  # first: autograd will not see our write
            if has_drifted:
                self._stash.own[param.tensor] = param.weights.clone()
                param.weights.copy_(anchor)
            if param.tensor not in self._stash.checksums:
                self._stash.checksums[param.tensor] = checksum(param.weights)

    def hide(self, params: Sequence[Param]) -> set[int]:
        """Put the worker's own weights back, except where the script has written. Returns the indices of those."""
        written = self._written(params)
        self._stash.put_back({param.tensor: param.weights for param in params}, written)
        for tensor in written:
            del self._stash.checksums[tensor]
        self._versions = {}
        return {param.index for param in params if param.tensor in written}

    def set_aside(self, params: Sequence[Param]) -> dict[int, Tensor]:
        """By index, the weights that :meth:`hide` would put back."""
        kept = self._stash.own.keys() - self._written(params)
        return {param.index: self._stash.own[param.tensor] for param in params if param.tensor in kept}

    def note_new_anchors(self) -> None:
        """Call it while the weights are hidden."""
        self._stash.checksums = {}

    def _written(self, params: Sequence[Param]) -> set[Tensor]:
        shown = {param.tensor: param.weights for param in params if param.tensor in self._versions}
        # Writing the agreed values again still undoes the steps that are set aside.
        rewritten = {each for each in shown if each in self._stash.own and version_of(each) != self._versions[each]}
        return self._stash.overwritten(shown) | rewritten
