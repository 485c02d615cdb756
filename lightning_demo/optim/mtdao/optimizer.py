"""The optimizer."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack, override

from lightning_demo.distributed.topology import Topology
from lightning_demo.optim.base import WorkerOptimizer
from lightning_demo.optim.engine import Engine, Source
from lightning_demo.optim.mtdao.engine import MTDAOEngine
from lightning_demo.optim.mtdao.rules import Rule
from lightning_demo.options import MTDAOKeywords, MTDAOOptions


class MTDAO(WorkerOptimizer):
    r"""Multi-timescale local updates (arXiv 2510.05361): workers step alone, and average now and then.

    Each worker, with its own gradient :math:`g`, first momenta :math:`u^j` and a second moment :math:`v`, computes

    .. math::
        u^j \leftarrow \beta_j u^j + (1 - \beta_j) g, \quad v \leftarrow \beta_2 v + (1 - \beta_2) g^2,

        x \leftarrow x - \eta \left( \gamma \frac{(1 - \sum_j \omega_j) g + \sum_j \omega_j u^j}{\sqrt{v} + \epsilon}
        + \lambda x \right).

    :math:`x`, each :math:`u^j` and :math:`v` are averaged over the workers, each with a period of its own. A slow
    momentum outlives a period, and so keeps the workers heading the same way.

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

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.0,
        *,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        **options: Unpack[MTDAOKeywords],
    ) -> None:
        rule = Rule(MTDAOOptions.from_keywords(options, also_valid=("lr", "weight_decay", "process_group")))
        super().__init__(
            params, {"lr": lr, "weight_decay": weight_decay}, MTDAOEngine(rule, Topology.of_group(process_group))
        )

    @contextmanager
    def agreed_weights(self) -> Iterator[None]:
        """Hold the workers' mean weights inside the block. Enter it on every rank; training goes on unchanged."""
        self._engine.swap_in_average(self.param_groups, self.state)
        try:
            yield
        finally:
            self._engine.restore_local(self.param_groups, self.state)

    @staticmethod
    @override
    def _engine_for(source: Source, options: MTDAOOptions, topology: Topology) -> Engine:
        return MTDAOEngine(Rule.following(source, options), topology)
