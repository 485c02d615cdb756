"""Having the model hold the workers' last agreed weights, while this worker's own are set aside."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from lightning_demo.methods.mtdao.dispatch import checksums, copy_where_
from lightning_demo.ops import batches
from lightning_demo.ops.stash import Stash, pairs_of
from lightning_demo.ops.transfers import HostCopy, upload
from lightning_demo.sync.params import Param
from lightning_demo.torch_patches import version_of


class AgreedWeights:
    """The values are copied, as scripts, FSDP2 and cuDNN keep views of a parameter's memory."""

    def __init__(self) -> None:
        self._stash: Stash[Tensor] = Stash(checksums, copy_where_)
        self._versions: dict[Tensor, int] = {}  # of the parameters that are shown
        self._verdict: tuple[Sequence[Param], HostCopy] | None = None  # of the last hiding

    @property
    def are_shown(self) -> bool:
        return bool(self._versions)

    def show(self, anchors: Mapping[Param, Tensor], has_drifted: bool) -> None:
        # First, as autograd will not see our write.
        self._versions = {param.tensor: version_of(param.tensor) for param in anchors}
        if has_drifted:
            weights = [param.weights for param in anchors]
            self._stash.own = dict(zip(self._versions, batches.clones(weights), strict=True))
            batches.copy_(weights, anchors.values())
        self._stash.note_shared(_weights(anchors))

    def hide(self, params: Sequence[Param], anchors: Mapping[Param, Tensor]) -> None:
        """Put the worker's own weights back. Where the script has written, its values go into ``anchors`` instead.

        The device decides which is which, and the host learns of it in :meth:`take_written`.
        """
        shown = [param for param in params if param.tensor in self._versions]
        if shown:
            is_written, weights = self._are_written(shown), _weights(shown)
            self._verdict = shown, HostCopy(is_written)
            copy_where_(is_written, pairs_of(map(anchors.get, shown), weights.values()))
            self._stash.put_back(weights, is_written)
        self._stash.own, self._versions = {}, {}

    def take_written(self) -> list[Param]:
        """The parameters that the last :meth:`hide` found written. Call it before the next showing."""
        if self._verdict is None:
            return []
        (shown, flags), self._verdict = self._verdict, None
        written = [param for param, flag in zip(shown, flags.wait().tolist(), strict=True) if flag]
        self._stash.forget_shared(param.tensor for param in written)
        return written

    def set_aside(self, params: Sequence[Param]) -> dict[int, Tensor]:
        """By index, the weights that :meth:`hide` would put back."""
        held = [param for param in params if param.tensor in self._stash.own]
        flags = self._are_written(held).tolist() if held else []
        return {param.index: self._stash.own[param.tensor] for param, flag in zip(held, flags, strict=True) if not flag}

    def note_new_anchors(self) -> None:
        """Call it while the weights are hidden."""
        self._stash.forget_shared()

    def _are_written(self, shown: Sequence[Param]) -> Tensor:
        is_written, own = self._stash.are_written(_weights(shown)), self._stash.own
        # Writing the agreed values again still undoes the steps that are set aside.
        rewritten = [p.tensor in own and version_of(p.tensor) != self._versions[p.tensor] for p in shown]
        return is_written | upload(rewritten, torch.bool, is_written.device) if any(rewritten) else is_written


def _weights(params: Iterable[Param]) -> dict[Tensor, Tensor]:
    return {param.tensor: param.weights for param in params}
