"""The savings report, as a Lightning callback."""

from typing import Any

import torch
from typing_extensions import override

from lightning_demo.lightning_patches import Callback, pl
from lightning_demo.report.savings import Savings


class CommSavings(Callback):
    """Logs the bytes and seconds that DeMo or MT-DAO spends, and what DDP would have sent.

    The strategy attaches one unless you did. It adds no collective. The ``comm/*`` figures are one worker's totals
    since the start of training, and carry on from a checkpoint. Under Fabric, pass it in ``callbacks``.

    Args:
        prog_bar: Show ``comm/savings`` in the progress bar.
        table: Print a table when training ends. Under Fabric the strategy prints it.
    """

    def __init__(self, prog_bar: bool = True, table: bool = True) -> None:
        self._prog_bar, self._table = prog_bar, table
        self._savings = Savings()
        self._fabric: Any = None
        self._before_validation: dict[str, Any] = {}

    @override
    def on_train_batch_end(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", *_: Any, **__: Any) -> None:
        self._savings.collect(trainer.optimizers)
        if trainer.barebones:
            return
        for name, value in self._savings.figures().items():
            in_bar = self._prog_bar and name == "comm/savings"
            # Lightning would copy a plain number to the module's device, and the copy would wait for the step.
            on_host = torch.tensor(value, dtype=torch.float32, device="cpu")
            pl_module.log(name, on_host, prog_bar=in_bar, logger=bool(trainer.loggers), batch_size=1)

    @override
    def on_validation_start(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        self._before_validation = dict(trainer.callback_metrics)

    @override
    def on_validation_end(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        before, self._before_validation = self._before_validation, {}
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            metrics = trainer.callback_metrics.items()
            self._savings.add_validation({name: value for name, value in metrics if value is not before.get(name)})

    @override
    def on_fit_end(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule") -> None:
        # Not on_train_end, where the progress bar is still open.
        self._savings.collect(trainer.optimizers)
        if not trainer.is_global_zero:
            return
        table = self._savings.table()
        if self._table and table:
            print(table, flush=True)
        self._savings.write_report()

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._savings.totals()

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._savings.restore(state_dict)

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        """Fabric's hook."""
        self._fabric = fabric

    def on_after_optimizer_step(self, strategy: Any, optimizer: Any) -> None:
        """Fabric's hook."""
        savings = getattr(strategy, "_savings", None)
        if self._fabric is not None and savings is not None:
            self._fabric.log_dict(savings.figures(), step=int(savings.totals()["steps"]))
