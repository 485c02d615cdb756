"""The optimizer."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import Unpack, override

from lightning_demo.comm.link import Link
from lightning_demo.optim import checkpoint, torch_private
from lightning_demo.optim.demo.engine import Engine
from lightning_demo.optim.demo.rules import Rule
from lightning_demo.options import DeMoKeywords, DeMoOptions


class DeMo(torch_private.ScalerAware, Optimizer):
    r"""Decoupled momentum (arXiv 2411.19870): workers share a few coefficients of their momentum, not gradients.

    Each worker, with its own gradient :math:`G` and an orthonormal transform :math:`T` on tiles, computes

    .. math::
        M \leftarrow \beta M + G, \quad Q = \operatorname{topk}(T M), \quad M \leftarrow M - \alpha T^{-1} Q,

        X \leftarrow X - \eta \, (\varphi(T^{-1} \operatorname{mean}_\text{workers} Q) + \lambda X).

    By default :math:`G` is first divided by its running RMS and :math:`\varphi` is :math:`\sqrt{\pi/2}` times the sign,
    which suits AdamW's learning rates.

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

    _engine: Engine

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.0,
        *,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        **options: Unpack[DeMoKeywords],
    ) -> None:
        rule = Rule(DeMoOptions.from_keywords(options, also_valid=("lr", "weight_decay", "process_group")))
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        for group in self.param_groups:
            for name in ("lr", "weight_decay"):
                if isinstance(group[name], str) or not 0 <= group[name] < float("inf"):
                    raise ValueError(f"{name} must be a finite number, 0 or more, got {group[name]!r}.")
        self._engine = Engine(rule, Link(process_group))
        self._engine.connect(self.param_groups, self.state)

    @override
    @torch_private.stands_in_for_scheduler_wrapper
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. This is a collective: every worker must call it."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._engine.step(self.param_groups, self.state, overflowed=self._unscale_and_find_overflow())
        torch_private.mark_stepped(self)
        return loss

    def consolidate_state_dict(self) -> None:
        """Gather every worker's momentum on worker 0, for its next :meth:`state_dict`. Call it on every worker."""
        own = checkpoint.save(self._engine, self._all_params(), self.state)["workers"]
        gathered = self._engine.link.gather_state(own)
        self._engine.gathered = {worker: state for entry in gathered for worker, state in entry.items()}

    @override
    def state_dict(self) -> dict[str, Any]:
        """The groups and this worker's momentum; everyone's after :meth:`consolidate_state_dict`."""
        saved = checkpoint.save(self._engine, self._all_params(), self.state)
        saved["workers"] = {**self._engine.gathered, **saved["workers"]}
        self._engine.gathered = {}
        # Ours is kept out of "state", which torch would cast to each parameter's dtype when loading.
        state_dict = {**super().state_dict(), "state": {}, checkpoint.KEY: saved}
        state_dict["param_groups"][0][checkpoint.MARK] = True
        return state_dict

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        loaded: dict[str, Any] = {}

        def take_ours(_: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
            loaded["steps"], loaded["state"] = checkpoint.load(state_dict, self._engine, self._all_params())
            return {"state": {}, "param_groups": state_dict["param_groups"]}

        def install_ours(_: Optimizer) -> None:
            self.param_groups[0].pop(checkpoint.MARK, None)
            self._engine.release_buffers()
            self._engine.steps, self._engine.gathered = loaded["steps"], {}
            self.state.update(loaded["state"])

        # As the innermost hooks, so that other hooks see the whole checkpoint before and the whole state after.
        with (
            self.register_load_state_dict_pre_hook(take_ours),
            self.register_load_state_dict_post_hook(install_ours, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_engine": self._engine}

    def _all_params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]
