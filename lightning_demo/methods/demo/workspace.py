"""What DeMo builds for one set of parameters, and builds again when they or the rule change."""

from typing import Any
from weakref import proxy

from lightning_demo.methods.demo.inputs import DeMoHolder, Inputs
from lightning_demo.methods.demo.moments import absorb_aliases
from lightning_demo.methods.demo.overwrites import Overwrites
from lightning_demo.methods.demo.plan import Plan, Signatures
from lightning_demo.methods.demo.rules import DeMoRule
from lightning_demo.methods.demo.state import FlatState
from lightning_demo.methods.demo.two_hops import PacketTwoHops
from lightning_demo.sync.checkpoint import merge
from lightning_demo.sync.params import ParamSet
from lightning_demo.sync.reducers import AllGather, Reducer


class Workspace:
    """The plan, and the flat state, the reducer and the overwrites that follow from it."""

    def __init__(self, engine: DeMoHolder, inputs: Inputs) -> None:
        self._engine: DeMoHolder = proxy(engine)
        self._inputs = inputs
        self.plan = self.new_plan(ParamSet([]), engine.rule)
        self.reducer: Reducer = AllGather(engine.topology, engine.traffic)
        self._flat: FlatState | None = None
        self.overwrites: Overwrites | None = None
        self._saved_overwrites: Any = None  # from a checkpoint or an earlier plan, until the next step

    def new_plan(self, params: ParamSet, rule: DeMoRule) -> Plan:
        return Plan(params, rule, self._engine.topology, self._inputs.weights_of)

    def plan_again(self, params: ParamSet, keep_errors: bool) -> None:
        """Collective within the worker."""
        if self.overwrites is not None:
            self.load_overwrites(self.overwrites.state_dict())
        self.plan, self._flat = self.new_plan(params, self._engine.rule), None
        self.replace_reducer(keep_errors)

    def replace_reducer(self, keep_errors: bool) -> None:
        """Collective within the worker, whose ranks may now divide the tiles in another way."""
        engine, topology = self._engine, self._engine.topology
        kept = self.reducer.state_dict() if keep_errors else {}
        if not engine.rule.takes_two_hops(topology.workers):
            self.reducer = AllGather(topology, engine.traffic)
            return
        self.reducer = PacketTwoHops(topology, engine.traffic, self.plan)
        if kept and engine.steps:
            on_host = {index: {at: run.cpu() for at, run in runs.items()} for index, runs in kept["errors"].items()}
            self.reducer.load_state_dict({"errors": merge(topology.intra_node.all_gather_object(on_host))})

    def flat_state(self) -> FlatState:
        state, node = self._engine.state, self._engine.topology.intra_node
        absorb_aliases(state, self._engine.rule, node)
        if self._flat is None or not self._flat.backs(state):
            self._flat = FlatState(self.plan, state, node)
        return self._flat

    def release_flat_state(self) -> None:
        self._flat = None

    def follow_overwrites(self) -> None:
        if self.overwrites is None and self._engine.rule.sends_steps:
            self.overwrites, self._saved_overwrites = Overwrites(self.plan, self._saved_overwrites), None

    def note_weights(self, known: Signatures | None = None) -> None:
        """As they are now, they are not the script's doing."""
        if self.overwrites is not None:
            self.overwrites.note_weights(known)

    def save_overwrites(self) -> Any:
        return self.overwrites.state_dict() if self.overwrites else self._saved_overwrites or {}

    def load_overwrites(self, saved: Any) -> None:
        self.overwrites, self._saved_overwrites = None, saved
