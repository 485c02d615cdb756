"""Having the model hold the workers' last agreed weights, while this worker's own are set aside."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_demo.methods.mtdao.dispatch import checksums, copy_where_
from lightning_demo.ops import batches
from lightning_demo.ops.transfers import HostCopy, upload
from lightning_demo.sync.params import Param
from lightning_demo.torch_patches import version_of


class AgreedWeights:
    """The values are copied, as scripts, FSDP2 and cuDNN keep views of a parameter's memory.

    What the script writes while they are shown stays. A checksum tells of that, also if it went through ``.data``.
    """

    def __init__(self) -> None:
        self._own: dict[Tensor, Tensor] = {}
        self._checksums: dict[Tensor, Tensor] = {}  # of the agreed weights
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
            self._own = dict(zip(self._versions, batches.clones(weights), strict=True))
            batches.copy_(weights, anchors.values())
        new = {param.tensor: param.weights for param in anchors if param.tensor not in self._checksums}
        if new:
            self._checksums.update(zip(new, checksums(list(new.values())).unbind(), strict=True))

    def hide(self, params: Sequence[Param], anchors: Mapping[Param, Tensor]) -> None:
        """Put the worker's own weights back. Where the script has written, its values go into ``anchors`` instead.

        The device decides which is which, and the host learns of it in :meth:`take_written`.
        """
        shown = [param for param in params if param.tensor in self._versions]
        if shown:
            is_written, weights = self._are_written(shown), [param.weights for param in shown]
            self._verdict = shown, HostCopy(is_written)
            copy_where_(is_written, [anchors.get(param) for param in shown], weights)
            copy_where_(~is_written, weights, [self._own.get(param.tensor) for param in shown])
        self._own, self._versions = {}, {}

    def take_written(self) -> list[Param]:
        """The parameters that the last :meth:`hide` found written. Call it before the next showing."""
        if self._verdict is None:
            return []
        (shown, flags), self._verdict = self._verdict, None
        written = [param for param, flag in zip(shown, flags.wait().tolist(), strict=True) if flag]
        for param in written:
            self._checksums.pop(param.tensor, None)
        return written

    def set_aside(self, params: Sequence[Param]) -> dict[int, Tensor]:
        """By index, the weights that :meth:`hide` would put back."""
        held = [param for param in params if param.tensor in self._own]
        flags = self._are_written(held).tolist() if held else []
        return {param.index: self._own[param.tensor] for param, flag in zip(held, flags, strict=True) if not flag}

    def note_new_anchors(self) -> None:
        """Call it while the weights are hidden."""
        self._checksums = {}

    def _are_written(self, shown: Sequence[Param]) -> Tensor:
        now = checksums([param.weights for param in shown])
        is_written = now != torch.stack([self._checksums[param.tensor].to(now.device) for param in shown])
        # Writing the agreed values again still undoes the steps that are set aside.
        rewritten = [p.tensor in self._own and version_of(p.tensor) != self._versions[p.tensor] for p in shown]
        return is_written | upload(rewritten, torch.bool, now.device) if any(rewritten) else is_written
