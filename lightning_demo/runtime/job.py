"""One strategy's or one Accelerator's models and optimizers, and the points at which their ranks synchronize."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from math import inf
from typing import Any, cast

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_demo.distributed import context
from lightning_demo.distributed.stragglers import Stragglers
from lightning_demo.ops.reductions import checksum
from lightning_demo.ops.shards import local
from lightning_demo.options import Options
from lightning_demo.options.job import JobOptions
from lightning_demo.runtime import replicas, sharding
from lightning_demo.runtime.buffers import SharedBuffers
from lightning_demo.runtime.collective_detector import CollectiveDetector
from lightning_demo.runtime.sources import layers_of
from lightning_demo.runtime.takeover import OPTIMIZERS, take_over
from lightning_demo.sync.engine import Engine, engine_of, has_engine, has_own_engine
from lightning_demo.sync.params import tensors_of
from lightning_demo.sync.reducers import AllReduce
from lightning_demo.torch_patches import is_dtensor

_AVERAGING = "an evaluation or a save"


class Job:
    """Build it on every rank, once the process group exists. ``scaler`` returns the loss scaler, if there is one."""

    def __init__(self, options: Options, job_options: JobOptions, local_rank: int, scaler: Callable[[], Any]) -> None:
        self.options, self.job_options, self._scaler = options, job_options, scaler
        self.topology = context.join(local_rank, job_options, options.describe())
        self.takes_local_steps = takes_local_steps(options)
        self.models: list[Module] = []
        self.optimizers: list[Optimizer] = []
        self._with_buffers: list[Module] = []
        self._sharded_units: list[Any] = []
        self._buffers, self._holds_average = SharedBuffers(), True
        self._collective_detector = CollectiveDetector()
        self._stragglers: Stragglers | None = None
        if (ours := context.current()) is not None:
            ours.exit_hooks.append(self._before_exit)
            self._stragglers = Stragglers(ours.watchdog) if cast(Any, options).diagnostics else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # it means nothing in another process

    @property
    def engines(self) -> list[Engine]:
        return list(map(engine_of, self.optimizers))

    @property
    def weights_may_differ(self) -> bool:
        return self.takes_local_steps or any(engine.weights_may_differ for engine in self.engines)

    def add_model(self, module: Module, share_buffers: bool = True) -> None:
        """Give every rank rank 0's weights. Collective."""
        self._sharded_units += (units := sharding.units_of(module))
        self._reshard()
        if units and not self.job_options.shard:
            raise ValueError("The model is sharded with fully_shard. Set shard=True, so that it is saved in shards.")
        whole = [name for name, param in module.named_parameters() if param.requires_grad and not is_dtensor(param)]
        if units and whole:
            raise ValueError(
                f"The model is sharded, but {whole[0]} is not, so nothing would average its gradient within the node."
                " Apply fully_shard to a module that holds it."
            )
        replicas.replicate(module, self.topology)
        self.models.append(module)
        if share_buffers:
            self._with_buffers.append(module)

    def add_moving_average(self, module: Module) -> None:
        """It follows its rank's own weights, so it is shared as buffers are."""
        self._with_buffers.append(module)

    def take_over(self, optimizer: Optimizer) -> str:
        """Returns the start-up line. Collective."""
        sharding.point_at_shards(optimizer)
        params = set(_params(optimizer))
        if has_engine(inner := layers_of(optimizer, self.options.title)[-1]):  # a new wrapper stands for the old
            self.optimizers = [each for each in self.optimizers if engine_of(each) is not engine_of(inner)]
        if earlier := [each for each in self.optimizers if engine_of(each).steps and params & set(_params(each))]:
            # The new one starts from the averaged weights. Should an earlier one step again, it is taken back in.
            self.swap_in_average("a new optimizer")
            self.optimizers = [each for each in self.optimizers if each not in earlier]
        line = take_over(optimizer, self.options, self.topology)
        self.optimizers.append(optimizer)
        return line

    def replace_optimizers(self, optimizers: Sequence[Optimizer]) -> list[str]:
        """Take over those that are new, and forget the others. Returns the start-up lines. Collective."""

        def is_known(each: Optimizer) -> bool:
            return has_own_engine(each) and engine_of(each).is_managed and engine_of(each).topology is self.topology

        # With no optimizer configured, Lightning puts in one that has no groups.
        lines = [self.take_over(each) for each in optimizers if each.param_groups and not is_known(each)]
        self.optimizers = list(filter(has_engine, optimizers))
        return lines

    def expect_steps(self, total: float) -> None:
        for engine in self.engines if total < inf else ():
            engine.expect_steps(int(total))

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        """Wrap the framework's step of an optimizer."""
        with engine_of(optimizer).under_scaler(self._scaler()) if has_engine(optimizer) else nullcontext():
            yield
        self._after_step(optimizer)

    def _after_step(self, optimizer: Optimizer) -> None:
        self._holds_average = False
        if not has_engine(optimizer):
            return
        if engine_of(optimizer) not in self.engines:
            self.optimizers.append(optimizer)
        traffic, ranks = engine_of(optimizer).traffic, self.topology.intra_node.size
        if ranks > 1:
            nbytes = sum(param.numel() * param.element_size() for param in _params(optimizer) if param.requires_grad)
            traffic.add(node_bytes=AllReduce.cost(nbytes, ranks).sent_bytes)
        if self._stragglers is not None:
            self._stragglers.note_step(sum(each.traffic.total_wait for each in self.engines))
            traffic.stragglers = self._stragglers.figures
        if self.takes_local_steps and self.topology.workers > 1:
            self._collective_detector.after_step()

    def all_arrive(self, topic: str) -> bool:
        """Whether all ranks are at this point. It never hangs if they are not."""
        ours = context.current()
        return self.topology.world.size == 1 or (ours is not None and ours.barrier.propose(topic))

    def require(self, occasion: str) -> None:
        """Stop the job unless all ranks come to this point after the same step."""
        if (ours := context.current()) is not None:
            ours.barrier.require(occasion)

    def swap_in_average(self, occasion: str | None = None) -> bool:
        """Have every rank hold the same weights and buffers until :meth:`restore_local`. Returns whether they do.

        With an ``occasion``, all ranks must come. Without one, a rank that is here alone keeps its own model.
        """
        if occasion is not None:
            self.require(occasion)
        elif self.is_synchronized:
            return True
        elif not self.all_arrive(_AVERAGING):
            return False
        self._reshard()
        if self._weights_differ():
            # A rank that ran a forward pass of its own has taken its weights back, so all start from there.
            self._restore_local_weights()
            for engine in self.engines:
                engine.swap_in_average()
        if self._with_buffers and self.topology.world.size > 1:
            self._buffers.swap_in_rank_0s(dict(self._named_buffers()), self.topology.world)
        self._holds_average = True
        return True

    @property
    def is_synchronized(self) -> bool:
        has_buffers = next(self._named_buffers(), None) is not None
        return self._holds_average or (not has_buffers and all(each.is_synchronized for each in self.engines))

    def restore_local(self) -> None:
        """Call it before each training forward pass. Local."""
        if self._holds_average:
            self._reshard()
        self._restore_local_weights()
        for engine in self.engines:
            if (extras := engine.extras_loaded) is not None:
                self._restore(extras)
                engine.extras_loaded = None
        if self._buffers.own:
            self._buffers.restore_local(dict(self._named_buffers()))
        self._holds_average = False

    def begin_save(self) -> bool:
        """Call it before any ``state_dict`` is taken. Returns whether all ranks take part."""
        is_together = self.swap_in_average() and self.all_arrive("a save")
        watchdog = self.topology.world.watchdog
        if watchdog is not None and not is_together:
            watchdog.check_unless_raised()  # or a routine save would replace a whole checkpoint with a partial one
        if self._sharded_units and not is_together:
            raise RuntimeError(
                f"Rank {self.topology.world.rank} is saving without the others, but holds only its shards of the"
                f" weights, so nothing is written. {(watchdog and watchdog.cause) or 'Save on every rank.'}"
            )
        scaler = self._scaler()
        extras = {"buffers": dict(self._buffers.own), "scaler": scaler.state_dict() if scaler else {}}
        for engine in self.engines:
            engine.extras_to_save = engine.extras_loaded or extras
        return is_together

    def finish(self, occasion: str | None = None) -> None:
        """Training has ended: complete what is under way, and :meth:`swap_in_average`."""
        if occasion is not None:
            self.require(occasion)
        self._reshard()
        for engine in self.engines:
            engine.finish()
            self._holds_average &= engine.is_synchronized
        self.swap_in_average()

    def release(self) -> None:
        """The models are the user's again, and the ranks may part."""
        for model in self.models:
            replicas.release(model)
        for engine in self.engines:
            engine.release_buffers()  # so that moving the state to the CPU frees the device
        if (watchdog := self.topology.world.watchdog) is not None:
            watchdog.is_armed = False

    def _weights_differ(self) -> bool:
        """Collective. They may not even in mid-period, if all ranks have just loaded the same ones."""
        if not self.weights_may_differ or self.topology.workers == 1:
            return False
        sums = [checksum(local(param)).cpu() for each in self.optimizers for param in _params(each)]
        totals = self.topology.world.all_gather_object(hash(tuple(map(int, sums))))
        return totals != totals[: self.topology.intra_node.size] * self.topology.workers

    def _reshard(self) -> None:
        """After an evaluation FSDP2 keeps gathered weights, which would not follow a change to the shards."""
        for unit in self._sharded_units:
            unit.reshard()

    def _restore_local_weights(self) -> None:
        for engine in reversed(self.engines):
            engine.restore_local()

    def _restore(self, extras: dict[str, Any]) -> None:
        self._buffers.load(extras.get("buffers", {}))
        if extras.get("scaler") and (scaler := self._scaler()):
            scaler.load_state_dict(extras["scaler"])

    def _named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Parameters that no optimizer has count too, as a moving average follows its rank's own weights."""
        trained = {param for optimizer in self.optimizers for param in _params(optimizer)}
        for number, model in enumerate(self._with_buffers):
            yield from model.named_buffers(prefix=str(number))
            if not self._sharded_units:
                yield from ((name, p) for name, p in model.named_parameters(prefix=str(number)) if p not in trained)

    def _before_exit(self) -> None:
        """A script may export its model on rank 0 after the other ranks have run out of script."""
        ours, may_export = context.current(), self.weights_may_differ and not self.is_synchronized
        if may_export and ours and ours.barrier.is_wanted_before_leaving(_AVERAGING):
            self.swap_in_average()


def takes_local_steps(options: Options) -> bool:
    return OPTIMIZERS[options.method]._engine_class.takes_local_steps


def _params(optimizer: Optimizer) -> list[Tensor]:
    return tensors_of(optimizer.param_groups)
