"""The optimizer whose whole step is its engine's."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_demo.distributed.topology import Topology
from lightning_demo.optim import state_dicts
from lightning_demo.optim.hardware import require_same_rounding
from lightning_demo.sync import checkpoint
from lightning_demo.sync.driver import driver_of
from lightning_demo.sync.engine import Engine, Loaded, engine_of, has_engine
from lightning_demo.sync.params import State
from lightning_demo.sync.rule import Rule
from lightning_demo.torch_patches import HookedOptimizer

Params = Iterable[Tensor] | Iterable[dict[str, Any]]
ARGUMENTS = ("lr", "weight_decay", "process_group")  # beside the options


class WorkerOptimizer(HookedOptimizer):
    """An optimizer that keeps the ranks together by itself, with no DDP between them."""

    _engine_class: ClassVar[type[Engine]]
    _rule_class: ClassVar[type[Rule]]

    def __init__(self, params: Params, defaults: dict[str, Any], rule: Rule, process_group: Any) -> None:
        option = rule.options.rule_option
        if getattr(rule.options, option) == "own":
            raise ValueError(
                f"{option}='own' runs another optimizer, but {type(self).__name__} was built in its place. Build that"
                " optimizer, and give the option to the strategy or the plugin."
            )
        super().__init__(params, defaults)
        for group in self.param_groups:
            for name in ("lr", "weight_decay"):
                if isinstance(group[name], str) or not 0 <= group[name] < float("inf"):
                    raise ValueError(f"{name} must be a finite number, 0 or more, got {group[name]!r}.")
        self._attach(rule, Topology.of_group(process_group))
        engine_of(self).connect()
        require_same_rounding(engine_of(self))

    def _attach(self, rule: Rule, topology: Topology) -> None:
        engine = self._engine_class(self, rule, topology)
        driver_of(engine).attach()

    def _state_for_torch(self) -> dict[int, Any]:
        """What the script's optimizer could resume from under DDP, by the parameter's index."""
        return {}

    def _goes_on_from_own_step(self) -> bool:
        """Whether the engine can load an entry that was saved while the script's optimizer took its own steps."""
        return False

    @property
    def state(self) -> Any:
        """The engine's, so that the frameworks move it between devices as they do any optimizer's."""
        return engine_of(self).state

    @state.setter
    def state(self, state: Any) -> None:
        if has_engine(self):
            engine_of(self).state = state

    def consolidate_state_dict(self) -> None:
        """Gather every worker's state on rank 0, for its next :meth:`state_dict`. Call it on every rank."""
        state_dicts.consolidate(self)

    @override
    def state_dict(self) -> dict[str, Any]:
        """The groups and this worker's state; everyone's after :meth:`consolidate_state_dict`."""
        # Ours is kept out of "state", which torch would cast to each parameter's dtype when loading.
        engine, plain = engine_of(self), {**super().state_dict(), "state": {}}
        if state_dicts.is_inside_state_dict(engine):
            return plain
        plain["state"] = self._state_for_torch()
        plain["param_groups"][0][checkpoint.MARK] = checkpoint.mark_for(plain["state"].values())
        return state_dicts.with_entry(plain, state_dicts.own_entry(self), engine)

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        engine, loaded = engine_of(self), list[tuple[Loaded, Any]]()
        if state_dicts.is_inside_state_dict(engine):
            super().load_state_dict({**state_dict, "state": {}})
            return

        def take_ours(_: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
            state_dict = state_dicts.completed(state_dict, engine)
            adopted: State = {}
            saved = state_dict.get(checkpoint.KEY, {})
            if "optimizers" in saved:
                is_own = saved["settings"].get(engine.rule.options.rule_option) == "own"
                theirs = state_dicts.theirs_in(state_dict, engine)
                if is_own:  # as if it came from DDP
                    as_foreign = checkpoint.load(theirs, engine)
                    adopted = as_foreign.state
                    if not (adopted and self._goes_on_from_own_step()):
                        loaded.append((as_foreign, None))
                        return {"state": {}, "param_groups": theirs["param_groups"]}
                state_dict = {**theirs, checkpoint.KEY: saved}
            ours = checkpoint.load(state_dict, engine)
            for param, entry in adopted.items():
                ours.state.setdefault(param, {}).update(entry)
            loaded.append((ours, state_dict.get(checkpoint.KEY)))
            return {"state": {}, "param_groups": state_dict["param_groups"]}

        def install_ours(_: Optimizer) -> None:
            self.param_groups[0].pop(checkpoint.MARK, None)
            state_dicts.install(engine, *loaded.pop())

        # As the innermost hooks, so that other hooks see the whole checkpoint before and the whole state after.
        with (
            self.register_load_state_dict_pre_hook(take_ours),
            self.register_load_state_dict_post_hook(install_ours, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @override
    def __getstate__(self) -> dict[str, Any]:
        engine = engine_of(self)
        return {**super().__getstate__(), "engine": (replace(engine.rule), engine._fields_to_copy())}

    @override
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name not in ("state", "engine")})
        if "engine" in state:  # load_state_dict calls this too
            rule, fields = state["engine"]
            self._attach(rule, Topology.of_group())
            self.state = state["state"]
            engine_of(self)._take_copied(fields)

    @override
    def _steps_after_overflow(self) -> bool:
        # Or the others would wait. Lightning will not clip for such an optimizer, so front ends use `under_scaler`.
        return engine_of(self).topology.world.size > 1 and not driver_of(engine_of(self)).is_managed
