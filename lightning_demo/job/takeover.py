"""Giving a script's optimizer an engine: one that steps in its place, or one that runs it as it is."""

import warnings
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_demo import torch_patches
from lightning_demo.distributed.topology import Topology
from lightning_demo.job.sources import layers_of, parts_of, source_of
from lightning_demo.optim import MTDAO, DeMo
from lightning_demo.optim.base import WorkerOptimizer
from lightning_demo.optim.rank_parameters import RankParameters, Shared, rank_parameters_of, shares_nothing
from lightning_demo.optim.state_dicts import StateDict, extend_state_dicts
from lightning_demo.options import Options
from lightning_demo.sync import checkpoint
from lightning_demo.sync.driver import driver_of
from lightning_demo.sync.engine import Engine, engine_of, has_engine, set_engine

OPTIMIZERS: dict[str, type[WorkerOptimizer]] = {"demo": DeMo, "mtdao": MTDAO}


def take_over(
    optimizer: Optimizer, options: Options, topology: Topology | None = None, shared: Shared = lambda: None
) -> str:
    """Make the optimizer one of the options' method, and return the start-up line. Call it on every rank.

    The change is made in place, as schedulers and scripts hold on to the object. The front end has already made
    the ranks' weights equal.
    """
    *wrappers, inner = layers_of(optimizer, options.title)
    name, topology = type(optimizer).__name__, topology or Topology.of_group()
    if has_engine(inner):
        engine = engine_of(inner)
        if options not in (type(engine.rule.options)(), engine.rule.options):
            raise ValueError(
                f"Options were given twice, to the {name} optimizer and to the {options.title} strategy or plugin, and"
                " they differ. Use one method, and set its options in one place."
            )
        sort_parameters(inner, shared)
        driver_of(engine).hand_over(topology)
    else:
        own = RankParameters(inner, steps_itself=bool(parts_of(inner)))
        own.sort(inner, shared)
        engine = _attach_engine(inner, options, topology, own)
    for each in (*wrappers, *parts_of(inner)):
        set_engine(each, engine)
    if wrappers:
        extend_state_dicts(optimizer, _load_under_saved_rule)
    if shares_nothing(inner):
        return f"{name} holds no parameter of a model that is set up so far, so each rank steps it alone, as under DDP."
    return _start_up_line(name, engine)


def sort_parameters(optimizer: Optimizer, shared: Shared) -> None:
    """Follow a change in which of an optimizer's parameters belong to their rank."""
    engine = engine_of(optimizer)
    own = rank_parameters_of(engine.optimizer)
    if own is not None and own.sort(engine.optimizer, shared):
        driver_of(engine).detach()
        if not shares_nothing(optimizer):
            driver_of(engine).attach()


def _attach_engine(
    optimizer: Optimizer, options: Options, topology: Topology, own: RankParameters | None = None
) -> Engine:
    cls, name = OPTIMIZERS[options.method], type(optimizer).__name__
    rule = cls._rule_class.following(source_of(optimizer), options)
    if not torch_patches.runs_step_hooks(optimizer):
        raise TypeError(
            f"{name} does not call torch.optim.Optimizer.__init__, so {options.title} cannot follow its steps. If it"
            " holds several optimizers, hand each of them over by itself."
        )
    if not (rule.is_own or all(isinstance(each.get("lr"), int | float | Tensor) for each in optimizer.param_groups)):
        raise TypeError(
            f"{options.title} needs a learning rate in every parameter group of {name}. Pass `lr` when you build it."
        )
    _refuse_dropped_checkpoint(optimizer)
    engine = cls._engine_class(optimizer, rule, topology)
    driver_of(engine).hand_over(topology)
    if rule.is_own:
        extend_state_dicts(optimizer, _load_under_saved_rule)
    else:
        engine.load(None, optimizer.state).install()
        # Nothing can be refused from here on.
        optimizer.state.clear()
        torch_patches.change_class(optimizer, cls)
    optimizer.param_groups[0].pop(checkpoint.MARK, None)
    if own is not None:
        own.attach(optimizer)
    driver_of(engine).attach()
    if shares_nothing(optimizer):
        driver_of(engine).detach()
    return engine


def _load_under_saved_rule(optimizer: Optimizer, state_dict: StateDict) -> bool:
    """A checkpoint of one of our rules has no state of the optimizer's own, so its run goes on under that rule."""
    old, saved = engine_of(optimizer), state_dict.get(checkpoint.KEY)
    if saved is None or "optimizers" in saved or saved["method"] != old.rule.options.method:
        return False
    inner, option = old.optimizer, old.rule.options.rule_option
    if old.rule.is_own:
        rule: Any = {option: saved["settings"][option]}
        warnings.warn(
            f"The {old.rule.options.title} checkpoint was trained with {option}={rule[option]!r}, and has no state for"
            f" {type(inner).__name__}'s own step. The run goes on with that rule. To use the optimizer's own step,"
            " load the weights alone.",
            stacklevel=2,
        )
        old.optimizer.state.clear()
        new = _attach_engine(inner, replace(old.rule.options, **rule), old.topology)
        driver_of(old).detach()
        for each in (*layers_of(optimizer, old.rule.options.title), *parts_of(inner)):
            set_engine(each, new)
    inner.load_state_dict(state_dict)
    return True


def _refuse_dropped_checkpoint(optimizer: Optimizer) -> None:
    mark = optimizer.param_groups[0].get(checkpoint.MARK)
    if mark is not None and mark == checkpoint.mark_for(optimizer.state.values()):
        raise RuntimeError(
            f"A lightning-demo checkpoint was loaded into {type(optimizer).__name__}, which dropped a part of it. Load"
            " the optimizer's state after fabric.setup() or accelerator.prepare()."
        )


def _start_up_line(source: str, engine: Engine) -> str:
    settings = ", ".join(f"{name}={value}" for name, value in engine.rule.settings().items() if value is not None)
    workers, ranks, opening = engine.topology.workers, engine.topology.intra_node.size, engine.rule.options.title
    opening += f" takes over {source} ({settings})."
    if workers == 1:
        return f"{opening} There is 1 worker, so nothing crosses a network and nothing is saved."
    profile, who = engine.profile(), f"{workers} workers" + f" ({ranks} ranks each)" * (ranks > 1)
    ours, ddp = profile.sent_bytes, profile.ddp_bytes
    saving = f"Each of {who} sends {ours:,.0f} bytes a step: a saving of {ddp / max(ours, 1):.1f}x over DDP."
    return " ".join(filter(None, (opening, profile.note, saving)))
