"""The MTDAO optimizer."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from typing_extensions import Unpack

from lightning_demo.methods.mtdao.engine import MTDAOEngine
from lightning_demo.methods.mtdao.rules import MTDAORule
from lightning_demo.optim.base import ARGUMENTS, Params, WorkerOptimizer
from lightning_demo.options import MTDAOKeywords, MTDAOOptions
from lightning_demo.sync.engine import engine_of


class MTDAO(WorkerOptimizer):
    r"""Multi-timescale local updates (arXiv 2510.05361): workers step alone, and average now and then.

    Each worker, with its own gradient :math:`g`, first momenta :math:`u^j` and a second moment :math:`v`, computes

    .. math::
        u^j \leftarrow \beta_j u^j + (1 - \beta_j) g, \quad v \leftarrow \beta_2 v + (1 - \beta_2) g^2,

        x \leftarrow x - \eta \left( \gamma \frac{(1 - \sum_j \omega_j) g + \sum_j \omega_j u^j}{\sqrt{v} + \epsilon}
        + \lambda x \right).

    :math:`x`, each :math:`u^j` and :math:`v` are averaged over the workers, each with a period of its own. A slow
    momentum outlives a period, and so keeps the workers heading the same way. By default the periods and the gain
    :math:`\gamma` follow what the workers measure.

    Do not wrap the model in ``DistributedDataParallel``. In a process group, build the optimizer on every rank: like
    DDP, it starts by copying rank 0's parameters to the others. Validate and save inside :meth:`agreed_weights`.

    Args:
        params: Parameters, or parameter groups.
        lr: The learning rate :math:`\eta`.
        weight_decay: Decoupled weight decay :math:`\lambda`.
        process_group: The workers. By default all ranks, or this process alone if there is no process group.
        **options: See :class:`~lightning_demo.options.MTDAOOptions`.

    >>> weight = torch.nn.Parameter(torch.ones(8, 8))
    >>> optimizer = MTDAO([weight], lr=0.25, base="sgdm")
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> with optimizer.agreed_weights():
    ...     weight.unique().tolist()
    [0.75]
    """

    _engine_class, _rule_class = MTDAOEngine, MTDAORule

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.0,
        *,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        **options: Unpack[MTDAOKeywords],
    ) -> None:
        rule = MTDAORule(MTDAOOptions.from_keywords(options, also_valid=ARGUMENTS))
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay}, rule, process_group)

    @contextmanager
    def agreed_weights(self) -> Iterator[None]:
        """Average the workers' weights for the block. Enter it on every rank. Training goes on from the average."""
        engine_of(self).swap_in_average()
        yield
