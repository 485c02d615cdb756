"""One strategy's or one Accelerator's models and optimizers, and the moments at which the ranks meet over them."""

import warnings
from collections.abc import Callable, Iterator
from math import inf
from typing import Any, cast

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_demo import __version__
from lightning_demo.distributed import context
from lightning_demo.distributed.communicator import checksum
from lightning_demo.distributed.stragglers import Stragglers
from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import ring_all_reduce_bytes
from lightning_demo.optim.base import WorkerOptimizer
from lightning_demo.optim.shards import is_dtensor, local
from lightning_demo.options import Options
from lightning_demo.options.job import JobOptions
from lightning_demo.runtime import replicas, sharding
from lightning_demo.runtime.buffers import SharedBuffers
from lightning_demo.runtime.collective_detector import CollectiveDetector
from lightning_demo.runtime.takeover import take_over

_AGREE = "an evaluation or a save"


class Job:
    """Build it on every rank, once the process group exists. ``scaler`` returns the loss scaler, if there is one."""

    def __init__(self, options: Options, job_options: JobOptions, local_rank: int, scaler: Callable[[], Any]) -> None:
        self.options, self.job_options, self._scaler = options, job_options, scaler
        card = {"the lightning-demo version": __version__, "method": options.method, **vars(options)}
        self.topology: Topology = context.join(local_rank, job_options, card)
        self.models: list[Module] = []
        self.optimizers: list[WorkerOptimizer] = []
        self._with_buffers: list[Module] = []
        self._sharded_units: list[Any] = []
        self._buffers, self._holds_average = SharedBuffers(), True
        self._collective_detector = CollectiveDetector()
        self._stragglers: Stragglers | None = None
        if (ours := context.current()) is not None:
            ours.last_call.append(self._last_call)
            self._stragglers = Stragglers(ours.watchdog) if cast(Any, options).diagnostics else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # it means nothing in another process

    @property
    def takes_local_steps(self) -> bool:
        return self.options.method == "mtdao"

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

    def add_follower(self, module: Module) -> None:
        """A moving average of a model. It follows its rank's own weights, so it is shared as buffers are."""
        self._with_buffers.append(module)

    def take_over(self, optimizer: Optimizer) -> str:
        """Returns the start-up line. Collective."""
        sharding.point_at_shards(optimizer)
        params = set(_params(optimizer))
        if earlier := [each for each in self.optimizers if each._engine.steps and params & set(_params(each))]:
            # The new one starts from the agreed weights. Should an earlier one step again, it is taken back in.
            self.swap_in_average("a new optimizer")
            self.optimizers = [each for each in self.optimizers if each not in earlier]
        line = take_over(optimizer, self.options, self.topology)
        self.optimizers.append(cast(WorkerOptimizer, optimizer))
        return line

    def expect_steps(self, total: float) -> None:
        """Tell a method with a period how long the run is."""
        for optimizer in self.optimizers:
            if self.takes_local_steps and total < inf:
                cast(Any, optimizer._engine).expect_steps(int(total))

    def stepped(self, optimizer: Optimizer) -> None:
        """Call it after each optimizer step."""
        self._holds_average = False
        if not isinstance(optimizer, WorkerOptimizer):
            return
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
        if self.topology.intra_node.size > 1:
            nbytes = sum(param.numel() * param.element_size() for param in _params(optimizer) if param.requires_grad)
            optimizer._engine.traffic.add(node_bytes=ring_all_reduce_bytes(nbytes, self.topology.intra_node.size))
        if self._stragglers is not None:
            self._stragglers.note_step(sum(each._engine.traffic.total_wait for each in self.optimizers))
            optimizer._engine.traffic.stragglers = self._stragglers.figures
        if self.takes_local_steps and self.topology.workers > 1:
            self._collective_detector.listen()

    def meet(self, topic: str) -> bool:
        """Whether all ranks are at this point. It never hangs if they are not."""
        ours = context.current()
        return self.topology.world.size == 1 or (ours is not None and ours.barrier.propose(topic))

    def require(self, occasion: str) -> None:
        """Stop the job unless all ranks come to this point after the same step."""
        if (ours := context.current()) is not None:
            ours.barrier.require(occasion)

    def swap_in_average(self, occasion: str | None = None) -> bool:
        """Have every rank hold the same weights and buffers until :meth:`resume`. Returns whether they do.

        With an ``occasion``, all ranks must come. Without one, a rank that is here alone keeps its own model.
        """
        if occasion is not None:
            self.require(occasion)
        elif self.is_synchronized:
            return True
        elif not self.meet(_AGREE):
            return False
        self._reshard()
        if self._weights_differ():
            # A rank that ran a forward pass of its own has taken its weights back, so all start from there.
            self._restore_local_weights()
            for optimizer in self.optimizers:
                optimizer._engine.swap_in_average(optimizer.param_groups, optimizer.state)
        if self._with_buffers and self.topology.world.size > 1:
            self._buffers.lend(dict(self._named_buffers()), self.topology.world)
        self._holds_average = True
        return True

    @property
    def is_synchronized(self) -> bool:
        has_buffers = next(self._named_buffers(), None) is not None
        return self._holds_average or (
            not has_buffers and all(each._engine.is_synchronized for each in self.optimizers)
        )

    def restore_local(self) -> None:
        """Call it before each training forward pass. Local."""
        if self._holds_average:
            self._reshard()
        self._restore_local_weights()
        for optimizer in self.optimizers:
            if (extras := optimizer._engine.extras_loaded) is not None:
                self._restore(extras)
                optimizer._engine.extras_loaded = None
        if self._buffers.own:
            self._buffers.take_back(dict(self._named_buffers()))
        self._holds_average = False

    def begin_save(self) -> bool:
        """Call it before any ``state_dict`` is taken. Returns whether all ranks take part."""
        is_together = self.swap_in_average() and self.meet("a save")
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
        for optimizer in self.optimizers:
            optimizer._engine.extras_to_save = optimizer._engine.extras_loaded or extras
        return is_together

    def finish(self, occasion: str | None = None) -> None:
        """Training has ended: complete what is under way, and :meth:`agree`."""
        if occasion is not None:
            self.require(occasion)
        self._reshard()
        for optimizer in self.optimizers:
            optimizer._engine.finish(optimizer.param_groups, optimizer.state)
        self.swap_in_average()

    def release(self) -> None:
        """The models are the user's again, and the ranks may part."""
        for model in self.models:
            replicas.release(model)
        for optimizer in self.optimizers:
            optimizer._engine.release_buffers()  # so that moving the state to the CPU frees the device
        if (watchdog := self.topology.world.watchdog) is not None:
            watchdog.is_armed = False

    def warn_of_partial_save(self) -> None:
        warnings.warn(
            f"Rank {self.topology.world.rank} is saving without the others, so this checkpoint is marked partial: it"
            " resumes, but not bit-exactly. To get a whole one, save on every rank.",
            stacklevel=2,
        )

    def _weights_differ(self) -> bool:
        """Collective. They may not even in mid-period, if all ranks have just loaded the same ones."""
        if not self.takes_local_steps or self.topology.workers == 1:
            return False
        sums = [
            checksum(local(param)).cpu() for each in self.optimizers for param in _params(each) if local(param).numel()
        ]
        totals = self.topology.world.all_gather_object(hash(tuple(map(int, sums))))
        return totals != totals[: self.topology.intra_node.size] * self.topology.workers

    def _reshard(self) -> None:
        """After an evaluation FSDP2 keeps gathered weights, which would not follow a change to the shards."""
        for unit in self._sharded_units:
            unit.reshard()

    def _restore_local_weights(self) -> None:
        for optimizer in reversed(self.optimizers):
            optimizer._engine.restore_local(optimizer.param_groups, optimizer.state)

    def _restore(self, extras: dict[str, Any]) -> None:
        self._buffers.restore(extras.get("buffers", {}))
        if extras.get("scaler") and (scaler := self._scaler()):
            scaler.load_state_dict(extras["scaler"])

    def _named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Parameters that no optimizer has count too, as a moving average follows its rank's own weights."""
        trained = {param for optimizer in self.optimizers for param in _params(optimizer)}
        for number, model in enumerate(self._with_buffers):
            yield from model.named_buffers(prefix=str(number))
            if not self._sharded_units:
                yield from ((name, p) for name, p in model.named_parameters(prefix=str(number)) if p not in trained)

    def _last_call(self) -> None:
        """A script may export its model on rank 0 after the other ranks have run out of script."""
        ours = context.current()
        if (
            self.takes_local_steps
            and not self.is_synchronized
            and ours
            and ours.barrier.is_wanted_before_leaving(_AGREE)
        ):
            self.swap_in_average()


def _params(optimizer: Optimizer) -> Iterator[Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])
