"""Warning of collectives that undo the point of local steps."""

import warnings

from lightning_demo.torch_patches import collectives_begun

_STEPS_IN_A_ROW = 8


class CollectiveDetector:
    def __init__(self) -> None:
        self._count, self._streak, self._has_warned = collectives_begun(), 0, False

    def after_step(self) -> None:
        count = collectives_begun()
        self._count, self._streak = count, self._streak + 1 if count != self._count else 0
        if self._streak >= _STEPS_IN_A_ROW and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "Something runs a collective across all ranks on every step, so MT-DAO still pays the link's latency"
                " each time. The usual causes, each with its fix, are: self.log(sync_dist=True, on_step=True), or"
                " gather(), reduce() or a barrier in the loop (do it once an epoch); SyncBatchNorm (turn it off);"
                " an iterable dataset under Accelerate (set dispatch_batches=False); logging_steps=1 or"
                " include_num_input_tokens_seen in transformers (log less often).",
                stacklevel=2,
            )
