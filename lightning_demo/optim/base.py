"""The torch optimizer around an engine."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_demo import torch_patches
from lightning_demo.distributed.topology import Topology
from lightning_demo.optim import checkpoint
from lightning_demo.optim.engine import Engine, Source


class WorkerOptimizer(torch_patches.ScalerAware, Optimizer):
    """An optimizer that keeps the ranks together by itself, with no DDP between them."""

    _engine: Engine

    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]], defaults: dict[str, Any], engine: Engine
    ) -> None:
        super().__init__(params, defaults)
        for group in self.param_groups:
            for name in ("lr", "weight_decay"):
                if isinstance(group[name], str) or not 0 <= group[name] < float("inf"):
                    raise ValueError(f"{name} must be a finite number, 0 or more, got {group[name]!r}.")
        self._engine = engine
        engine.connect(self.param_groups, self.state)

    @staticmethod
    def _engine_for(source: Source, options: Any, topology: Topology) -> Engine:
        """An engine that stands in for the user's optimizer, or an error that names the option to set."""
        raise NotImplementedError

    @override
    @torch_patches.stands_in_for_scheduler_wrapper
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. Every rank must call it equally often."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._engine.step(self.param_groups, self.state, self._unscale_and_find_overflow(), self._is_scaled)
        torch_patches.mark_stepped(self)
        return loss

    def consolidate_state_dict(self) -> None:
        """Gather every worker's state on rank 0, for its next :meth:`state_dict`. Call it on every rank."""
        engine = self._engine
        own = checkpoint.save(engine, self._all_params(), self.state)
        engine.gathered = checkpoint.merge(engine.topology.world.gather_state(own))

    @override
    def state_dict(self) -> dict[str, Any]:
        """The groups and this worker's state; everyone's after :meth:`consolidate_state_dict`."""
        engine = self._engine
        saved = checkpoint.merge([checkpoint.save(engine, self._all_params(), self.state), engine.gathered])
        saved["partial"] = len(saved["ranks"]) < saved["num_ranks"] and not engine.has_rank_files
        engine.gathered = {}
        # Ours is kept out of "state", which torch would cast to each parameter's dtype when loading.
        state_dict = {**super().state_dict(), "state": {}, checkpoint.KEY: saved}
        state_dict["param_groups"][0][checkpoint.MARK] = True
        return state_dict

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        loaded: dict[str, Any] = {}

        def take_ours(_: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
            loaded["state"] = checkpoint.load(state_dict, self._engine, self._all_params())
            loaded["entry"] = state_dict.get(checkpoint.KEY)
            return {"state": {}, "param_groups": state_dict["param_groups"]}

        def install_ours(_: Optimizer) -> None:
            self.param_groups[0].pop(checkpoint.MARK, None)
            self._engine.release_buffers()
            self.state.update(loaded["state"])
            self._engine.loaded(loaded["entry"], self.param_groups, self.state)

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
