"""Turning a user's optimizer into DeMo."""

import inspect
import warnings
from typing import cast

from torch import Tensor
from torch.optim import Optimizer

from lightning_demo.comm.link import Link
from lightning_demo.comm.traffic import ring_all_reduce_bytes
from lightning_demo.optim import checkpoint, torch_private
from lightning_demo.optim.demo.engine import Engine
from lightning_demo.optim.demo.optimizer import DeMo
from lightning_demo.optim.demo.rules import Family, Rule
from lightning_demo.options import DeMoOptions

# By name, so that other packages' versions are recognised without importing them. Whole names only: the
# learning rate of a DAdaptAdam or an AdamWScheduleFree means something else.
_COUPLED_ADAMS = "Adam NAdam RAdam Adamax Adam8bit Adam32bit PagedAdam PagedAdam8bit PagedAdam32bit"
_ADAMWS = "AdamW FusedAdam SparseAdam AdamW4bit AdamW8bit AdamW32bit PagedAdamW PagedAdamW8bit PagedAdamW32bit"
_SIGNS = "Lion Lion8bit Lion32bit PagedLion PagedLion8bit PagedLion32bit Signum SignSGD"
_FAMILIES: dict[str, Family] = {
    **dict.fromkeys(f"{_COUPLED_ADAMS} {_ADAMWS}".split(), "adam"),
    **dict.fromkeys(_SIGNS.split(), "sign"),
    **dict.fromkeys(("SGD", "FusedSGD"), "sgd"),
    **dict.fromkeys(("Muon", "SingleDeviceMuon"), "muon"),
}
_IMPOSSIBLE = {
    "LBFGS": "its line search has no fixed step",
    "ZeroRedundancyOptimizer": "it shards the state, and each DeMo worker needs its own whole momentum",
    "PostLocalSGDOptimizer": "it averages the weights itself",
}


def take_over(optimizer: Optimizer, options: DeMoOptions) -> str:
    """Make the optimizer a :class:`DeMo` and return the start-up line. Call it on every rank.

    The change is made in place, as schedulers and scripts hold on to the object. The front end has already made
    the ranks' weights equal.
    """
    source = type(optimizer).__name__
    if isinstance(optimizer, DeMo):
        if options not in (DeMoOptions(), optimizer._engine.rule.options):
            raise ValueError(
                "DeMo options were given twice, to the DeMo optimizer and to the strategy or plugin, and they"
                " differ. Set them in one place."
            )
        engine = optimizer._engine
        engine.connect(optimizer.param_groups, optimizer.state, broadcast=False)
    else:
        engine = Engine(rule_for(optimizer, options), Link())
        _check_state(optimizer)
        engine.connect(optimizer.param_groups, {}, broadcast=False)
        optimizer.state.clear()
        optimizer.param_groups[0].pop(checkpoint.MARK, None)
        torch_private.change_class(optimizer, DeMo)
        cast(DeMo, optimizer)._engine = engine
    engine.framework_handles_scaler = True
    return _start_up_line(source, engine)


def rule_for(optimizer: Optimizer, options: DeMoOptions) -> Rule:
    name = type(optimizer).__name__
    for cls in type(optimizer).__mro__:
        if cls.__name__ in _IMPOSSIBLE:
            raise TypeError(
                f"DeMo cannot take over {name} with any `update` option: {_IMPOSSIBLE[cls.__name__]}."
                " Use a plain optimizer such as AdamW or SGD."
            )
    known = _known_class(type(optimizer))
    if known is None and options.update == "auto":
        raise TypeError(
            f"DeMo replaces the optimizer's step, and does not know which update rule matches {name}. Pick one with"
            " the `update` option: 'adam', 'sign', 'identity' (SGD) or 'muon', as in DeMoStrategy(update='adam') or"
            " `update: adam` under demo_config. The Adam family, SGD, Lion and Muon need no option."
        )
    if not all(isinstance(group.get("lr"), int | float | Tensor) for group in optimizer.param_groups):
        raise TypeError(f"DeMo needs a learning rate in every parameter group of {name}. Pass it `lr`.")
    if known is None:
        return Rule(options)
    # apex's and DeepSpeed's FusedAdam keep the kind of decay in an attribute.
    coupled = known in _COUPLED_ADAMS.split() or not getattr(optimizer, "adam_w_mode", True)
    return Rule(options, _FAMILIES[known], coupled)


def _known_class(cls: type[Optimizer]) -> str | None:
    """A subclass counts as its parent unless it has a step of its own, which we would silently drop."""
    for parent in cls.__mro__:
        if parent.__name__ in _FAMILIES:
            same_step = inspect.unwrap(cls.step) is inspect.unwrap(cast(type[Optimizer], parent).step)
            return parent.__name__ if same_step else None
    return None


def _check_state(optimizer: Optimizer) -> None:
    has_state = any(optimizer.state.values())
    if checkpoint.MARK in optimizer.param_groups[0] and not has_state:
        raise RuntimeError(
            f"A DeMo checkpoint was loaded into {type(optimizer).__name__}, which dropped its momentum. Load the"
            " optimizer's state after fabric.setup() or accelerator.prepare()."
        )
    if has_state:
        warnings.warn(
            f"DeMo cannot use the state that {type(optimizer).__name__} already has; its momentum starts from zero.",
            stacklevel=3,
        )


def _start_up_line(source: str, engine: Engine) -> str:
    settings = ", ".join(f"{name}={value}" for name, value in engine.rule.settings().items() if value is not None)
    workers = engine.link.workers
    if workers == 1:
        saving = "There is 1 worker, so nothing crosses a network and nothing is saved."
    else:
        ours = (workers - 1) * engine.packet_bytes
        ddp = ring_all_reduce_bytes(engine.layout.gradient_bytes, workers)
        saving = f"Each of {workers} workers sends {ours:,} bytes a step: a saving of {ddp / ours:.1f}x over DDP."
    return f"DeMo takes over {source} ({settings}). {saving}"
