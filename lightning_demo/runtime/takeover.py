"""Turning a user's optimizer into one of ours."""

import inspect
from typing import cast

from torch import Tensor
from torch.optim import Optimizer

from lightning_demo import torch_patches
from lightning_demo.distributed.topology import Topology
from lightning_demo.optim import MTDAO, DeMo
from lightning_demo.optim.base import WorkerOptimizer
from lightning_demo.options import Options
from lightning_demo.sync import checkpoint
from lightning_demo.sync.engine import Engine, engine_of
from lightning_demo.sync.rule import Family, Source

OPTIMIZERS: dict[str, type[WorkerOptimizer]] = {"demo": DeMo, "mtdao": MTDAO}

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
    "ZeroRedundancyOptimizer": "it shards the state, and each worker needs its own whole momentum",
    "PostLocalSGDOptimizer": "it averages the weights itself",
}


def take_over(optimizer: Optimizer, options: Options, topology: Topology | None = None) -> str:
    """Make the optimizer one of the options' method, and return the start-up line. Call it on every rank.

    The change is made in place, as schedulers and scripts hold on to the object. The front end has already made
    the ranks' weights equal.
    """
    name, topology = type(optimizer).__name__, topology or Topology.of_group()
    if isinstance(optimizer, WorkerOptimizer):
        engine = engine_of(optimizer)
        if options not in (type(engine.options)(), engine.options):
            raise ValueError(
                f"Options were given twice, to the {name} optimizer and to the {options.title} strategy or plugin, and"
                " they differ. Use one method, and set its options in one place."
            )
        engine.set_topology(topology)
        engine.connect(broadcast=False)
    else:
        cls = OPTIMIZERS[options.method]
        rule = cls._engine_class.rule_class.following(source_of(optimizer, options.title), options)
        engine = cls._engine_class(optimizer, rule, topology)
        _refuse_dropped_checkpoint(optimizer)
        engine.connect(broadcast=False)
        engine.state.update(engine.adopt(optimizer.state))
        # Nothing can be refused from here on.
        optimizer.state.clear()
        optimizer.param_groups[0].pop(checkpoint.MARK, None)
        torch_patches.change_class(optimizer, cls)
        engine.attach(optimizer)
    engine.is_managed = True
    return _start_up_line(name, engine)


def source_of(optimizer: Optimizer, title: str) -> Source:
    name = type(optimizer).__name__
    for cls in type(optimizer).__mro__:
        if cls.__name__ in _IMPOSSIBLE:
            raise TypeError(
                f"{title} cannot take over {name}, whatever the options: {_IMPOSSIBLE[cls.__name__]}."
                " Use a plain optimizer such as AdamW or SGD."
            )
    if not all(isinstance(group.get("lr"), int | float | Tensor) for group in optimizer.param_groups):
        raise TypeError(
            f"{title} needs a learning rate in every parameter group of {name}. Pass `lr` when you build it."
        )
    if (known := _known_class(type(optimizer))) is None:
        return Source(name, None)
    # apex's and DeepSpeed's FusedAdam keep the kind of decay in an attribute.
    coupled = known in _COUPLED_ADAMS.split() or not getattr(optimizer, "adam_w_mode", True)
    return Source(name, _FAMILIES[known], coupled)


def _known_class(cls: type[Optimizer]) -> str | None:
    """A subclass counts as its parent unless it has a step of its own, which we would silently drop."""
    for parent in cls.__mro__:
        if parent.__name__ in _FAMILIES:
            same_step = inspect.unwrap(cls.step) is inspect.unwrap(cast(type[Optimizer], parent).step)
            return parent.__name__ if same_step else None
    return None


def _refuse_dropped_checkpoint(optimizer: Optimizer) -> None:
    if checkpoint.MARK in optimizer.param_groups[0] and not any(optimizer.state.values()):
        raise RuntimeError(
            f"A lightning-demo checkpoint was loaded into {type(optimizer).__name__}, which dropped its momentum. Load"
            " the optimizer's state after fabric.setup() or accelerator.prepare()."
        )


def _start_up_line(source: str, engine: Engine) -> str:
    settings = ", ".join(f"{name}={value}" for name, value in engine.rule.settings().items() if value is not None)
    workers, ranks = engine.topology.workers, engine.topology.intra_node.size
    ours, ddp = engine.expected_bytes()
    if workers == 1:
        saving = "There is 1 worker, so nothing crosses a network and nothing is saved."
    else:
        who = f"{workers} workers" + f" ({ranks} ranks each)" * (ranks > 1)
        saving = f"Each of {who} sends {ours:,.0f} bytes a step: a saving of {ddp / max(ours, 1):.1f}x over DDP."
    return f"{engine.options.title} takes over {source} ({settings}). {saving}"
