"""The DeMo optimizer."""

from typing import Any, cast

import torch
from torch import Tensor
from typing_extensions import Unpack, override

from lightning_demo.methods.demo import adam
from lightning_demo.methods.demo.engine import DeMoEngine
from lightning_demo.methods.demo.rules import DeMoRule
from lightning_demo.optim.base import ARGUMENTS, Params, WorkerOptimizer
from lightning_demo.options import DeMoKeywords, DeMoOptions
from lightning_demo.sync.engine import engine_of
from lightning_demo.sync.params import ParamSet


class DeMo(WorkerOptimizer):
    r"""Decoupled momentum (arXiv 2411.19870): workers share a few coefficients of their momentum, not gradients.

    Each worker, with its own gradient :math:`G` and an orthonormal transform :math:`T` on tiles, computes

    .. math::
        M \leftarrow \beta M + G, \quad Q = \operatorname{topk}(T M), \quad M \leftarrow M - \alpha T^{-1} Q,

        X \leftarrow X - \eta \, (\varphi(T^{-1} \operatorname{mean}_\text{workers} Q) + \lambda X).

    By default :math:`G` is a whole step of AdamW, :math:`\beta = \alpha = 1`, :math:`T` and :math:`\varphi` change
    nothing, and a packet also carries what Adam's momentum is about to add. AdamW's learning rates carry over.

    Do not wrap the model in ``DistributedDataParallel``. In a process group, build the
    optimizer on every rank: like DDP, it starts by copying rank 0's parameters to the others.

    Args:
        params: Parameters, or parameter groups.
        lr: The learning rate :math:`\eta`.
        weight_decay: Decoupled weight decay :math:`\lambda`.
        process_group: The workers. By default all ranks, or this process alone if there is no process group.
        **options: See :class:`~lightning_demo.options.DeMoOptions`.

    >>> weight = torch.nn.Parameter(torch.ones(8, 8))
    >>> optimizer = DeMo([weight], lr=0.25, update="sign")
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> weight.unique().tolist()
    [0.75]
    """

    _engine_class, _rule_class = DeMoEngine, DeMoRule

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.0,
        *,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        **options: Unpack[DeMoKeywords],
    ) -> None:
        rule = DeMoRule(DeMoOptions.from_keywords(options, also_valid=ARGUMENTS))
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay}, rule, process_group)

    @override
    def _state_for_torch(self) -> dict[int, Any]:
        return adam.exported(ParamSet(self.param_groups).all, self.state) if self._is_adam() else {}

    @override
    def _goes_on_from_own_step(self) -> bool:
        return self._is_adam()

    def _is_adam(self) -> bool:
        return cast(DeMoRule, engine_of(self).rule).update == "adam"
