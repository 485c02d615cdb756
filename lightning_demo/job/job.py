"""One strategy's or one Accelerator's models and optimizers, and the points at which their ranks synchronize."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from math import inf
from typing import Any, cast
from weakref import finalize, proxy, ref

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_demo.checkpoint.lone_saves import LoneSaves
from lightning_demo.checkpoint.rank_files import RankFileLoader
from lightning_demo.checkpoint.saving import SaveInterrupted
from lightning_demo.distributed import context
from lightning_demo.distributed.elastic.process_group import is_joining
from lightning_demo.distributed.stragglers import Stragglers
from lightning_demo.distributed.watchdog import Watchdog
from lightning_demo.job.skipped_steps import SkippedSteps
from lightning_demo.job.sources import layers_of
from lightning_demo.job.takeover import OPTIMIZERS, sort_parameters, take_over
from lightning_demo.membership.membership import Membership
from lightning_demo.ops.shards import local
from lightning_demo.optim.hardware import require_same_rounding
from lightning_demo.optim.job_parts import job_parts_of
from lightning_demo.optim.rank_parameters import shares_nothing
from lightning_demo.options import Options
from lightning_demo.options.job import JobOptions
from lightning_demo.replicas import replicas, sharding
from lightning_demo.replicas.agreement import copy_rank_0s_weights, weights_differ
from lightning_demo.replicas.model_buffers import ModelBuffers
from lightning_demo.replicas.unheld import UnheldParameters
from lightning_demo.report.meter import Meter
from lightning_demo.sync import layers
from lightning_demo.sync.driver import driver_of
from lightning_demo.sync.engine import Engine, LocalStepsEngine, engine_of, has_engine, has_own_engine
from lightning_demo.sync.params import ParamSet, tensors_of
from lightning_demo.sync.reducers import AllReduce
from lightning_demo.torch_patches import calling_before_zero_grad, is_dtensor

_AVERAGING = "an evaluation or a save"


class Job:
    """Build it on every rank, once the process group exists. ``scaler`` returns the loss scaler, if there is one."""

    def __init__(self, options: Options, job_options: JobOptions, local_rank: int, scaler: Callable[[], Any]) -> None:
        self.options, self.job_options, self._scaler = options, job_options, scaler
        self.topology = context.join(local_rank, job_options, options.describe())
        self.takes_local_steps = takes_local_steps(options)
        self.shows_agreed_after_step = True
        self.models: list[Module] = []
        self._patches, self._watches_zero_grad = ExitStack(), False
        finalize(self, self._patches.close)
        self._unheld = UnheldParameters(self.topology, lambda: self._stepping_engines)
        ours = context.current()
        self.membership = None if ours is None or ours.elastic is None else Membership(self, ours.elastic, ours.barrier)
        # What a joining rank loads is replaced by the job's state.
        self.rank_files = RankFileLoader(proxy(self), job_options.allow_missing_ranks or is_joining())
        self._is_saving_together = False
        self.forget()
        self.meter = Meter(self.topology, job_options, self.takes_local_steps)
        self._stragglers: Stragglers | None = None
        if ours is not None:
            ours.exit_hooks.append(partial(_before_exit, ref(self)))  # the context lasts as long as the process
            self._stragglers = Stragglers(ours.watchdog) if cast(Any, options).diagnostics else None

    def forget(self) -> None:
        """Hold no model and no optimizer. Local."""
        self._let_go_of_models()
        self.models = []
        self.optimizers: list[Optimizer] = []
        self._sharded_units: list[Any] = []
        self._lone_saves: LoneSaves | None = None
        self.buffers = ModelBuffers(self.topology, self.models, self._trained_parameters)
        self.holds_average, self._shows_agreed = True, False
        self._skipped, self._is_stepping = SkippedSteps(), False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # it means nothing in another process

    @property
    def engines(self) -> list[Engine]:
        return list(map(engine_of, self.optimizers))

    @property
    def _stepping_engines(self) -> list[Engine]:
        return [engine_of(each) for each in self.optimizers if not shares_nothing(each)]

    @property
    def modules(self) -> list[Module]:
        """The models and their moving averages."""
        return list(dict.fromkeys([*self.models, *self.buffers.sharing]))

    @property
    def weights_may_differ(self) -> bool:
        return self.takes_local_steps or any(engine.profile().weights_may_differ for engine in self.engines)

    def add_model(self, module: Module, share_buffers: bool = True) -> None:
        """Give every rank rank 0's weights. Collective."""
        units = sharding.units_of(module)
        self._sharded_units += units
        self._reshard()
        if units and not self.job_options.shard:
            raise ValueError("The model is sharded with fully_shard. Set shard=True, so that it is saved in shards.")
        whole = [name for name, param in module.named_parameters() if param.requires_grad and not is_dtensor(param)]
        if units and whole:
            raise ValueError(
                f"The model is sharded, but {whole[0]} is not, so nothing would average its gradient within the node."
                " Apply fully_shard to a module that holds it."
            )
        replicas.replicate(module, self.topology, self._free_to_step)
        self.models.append(module)
        layers.note_model(module)
        self._unheld.add_model(module, replicas.shared(module, module.named_parameters()))
        self.buffers.note_current_values()
        if share_buffers:
            self.buffers.share(module)
        self.meter.name_models(self.models)
        for optimizer in self.optimizers:
            sort_parameters(optimizer, self._shared_parameters)
            require_same_rounding(engine_of(optimizer))  # its parameters may only now be on their device
        ours = context.current()
        if units and self.topology.intra_node.size > 1 and ours is not None:
            self._lone_saves = self._lone_saves or LoneSaves(self, ours)
            self._lone_saves.add_model(module)

    def take_over(self, optimizer: Optimizer) -> str:
        """Returns the start-up line. Collective."""
        sharding.point_at_shards(optimizer)
        params = set(_params(optimizer))
        inner = layers_of(optimizer, self.options.title)[-1]
        if has_engine(inner):  # a new wrapper stands for the old
            self.optimizers = [each for each in self.optimizers if engine_of(each) is not engine_of(inner)]
        earlier = [each for each in self.optimizers if engine_of(each).steps and params & set(_params(each))]
        if earlier:
            # The new one starts from the averaged weights. Should an earlier one step again, it is taken back in.
            self.swap_in_average("a new optimizer")
            self.optimizers = [each for each in self.optimizers if each not in earlier]
        line = take_over(optimizer, self.options, self.topology, self._shared_parameters)
        require_same_rounding(engine_of(optimizer))
        self.optimizers.append(optimizer)
        self.rank_files.serve(engine_of(optimizer))
        self._unheld.watch()
        if self.membership is None or self.membership.world.is_as_it_began:
            self.meter.measure_link([param.tensor for param in ParamSet(optimizer.param_groups).all])
        return line

    def replace_optimizers(self, optimizers: Sequence[Optimizer]) -> list[str]:
        """Take over those that are new, and forget the others. Returns the start-up lines. Collective."""

        def is_known(each: Optimizer) -> bool:
            return has_own_engine(each) and engine_of(each).topology is self.topology

        # With no optimizer configured, Lightning puts in one that has no groups.
        lines = [self.take_over(each) for each in optimizers if each.param_groups and not is_known(each)]
        self.optimizers = list(filter(has_engine, optimizers))
        for optimizer in self.optimizers:
            sort_parameters(optimizer, self._shared_parameters)
            self.rank_files.serve(engine_of(optimizer))
        self._unheld.watch()
        return lines

    def expect_steps(self, total: float) -> None:
        for engine in _with_local_steps(self.optimizers) if total < inf else ():
            engine.expect_steps(int(total))

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        """Wrap the framework's step of an optimizer."""
        if has_engine(optimizer):
            sort_parameters(optimizer, partial(self._shared_parameters, awaits_models=False))
            if shares_nothing(optimizer):
                yield
                return
        engine = engine_of(optimizer) if has_engine(optimizer) else None
        if self.membership is not None:
            self.membership.before_step()
        self._restore_extras()  # Lightning runs the forward pass inside the step
        self.buffers.repair_by_gradients(optimizer)
        self._is_stepping = True
        try:
            under_scaler = driver_of(engine).under_scaler(self._scaler()) if engine else nullcontext()
            with self._streaming_buffers(engine), under_scaler:
                yield
        finally:
            self._is_stepping = False
        self._skipped.after_step()
        self._after_step(optimizer)

    def _streaming_buffers(self, engine: Engine | None) -> AbstractContextManager[None]:
        if engine is None or [engine] != self._stepping_engines[:1] or self.topology.world.size == 1:
            return nullcontext()
        return self.buffers.stream.during_step(engine)

    def before_backward(self, loss: Tensor, share: float = 1.0) -> None:
        """``share`` is this loss's part in the step's."""
        self._restore_extras()  # a loaded loss scale must be in place before the loss is scaled
        if self.takes_local_steps:  # the script may have exported the model since the forward pass
            self._restore_local_weights()
        self.meter.add_loss(loss, share)
        if self.membership is not None:
            self.membership.samples.weigh(loss)
        if isinstance(loss, Tensor):
            self.buffers.repair_by_loss(loss)

    def after_backward(self) -> None:
        self._skipped.after_backward(self._stepping_engines)
        if not self._watches_zero_grad and context.current() is not None:
            self._patches.enter_context(calling_before_zero_grad(partial(_before_zero_grad, ref(self))))
            self._watches_zero_grad = True
        if self._lone_saves is not None:
            self._lone_saves.note_backward_pass()

    def sit_out_skipped_steps(self, discarded: Iterable[Tensor]) -> bool:
        """Join the other workers in a step that this rank's script has skipped. Returns whether there was one."""
        watchdog = self.topology.world.watchdog
        missed = self._skipped.on_discard(discarded) if watchdog is not None and watchdog.is_armed else []
        for engine in missed:
            with self._streaming_buffers(engine):
                driver_of(engine).sit_out()
            self._after_step(next(each for each in self.optimizers if engine_of(each) is engine))
        return bool(missed)

    def _sit_out_if_not_finite(self) -> bool:
        """A finite gradient may only be waiting for its step, while this rank evaluates or saves alone."""
        unused = self._skipped.unused()
        is_finite = all(local(cast(Tensor, param.grad)).sum().isfinite() for param in unused)
        return not is_finite and self.sit_out_skipped_steps(unused)

    def _after_step(self, optimizer: Optimizer) -> None:
        self.holds_average = False
        if not has_engine(optimizer):
            return
        if engine_of(optimizer) not in self.engines:
            self.optimizers.append(optimizer)
        traffic, ranks = engine_of(optimizer).traffic, self.topology.intra_node.size
        if ranks > 1:
            nbytes = sum(param.numel() * param.element_size() for param in _params(optimizer) if param.requires_grad)
            traffic.add(node_bytes=AllReduce.cost(nbytes, ranks).sent_bytes)
        if self._stragglers is not None:
            self._stragglers.note_step(sum(each.traffic.total("wait_seconds") for each in self.engines))
            traffic.stragglers = self._stragglers.figures
        self.meter.after_step(traffic)
        if self.membership is not None:
            self.membership.after_step()
        if self.shows_agreed_after_step:
            self.show_agreed_weights([optimizer])
        if self._lone_saves is not None:
            self._lone_saves.note_update()

    @contextmanager
    def regrouping(self, workers: int) -> Iterator[None]:
        """Wrap a change in the workers. Afterwards, a rank that has joined is in the same state as the others."""
        self._reshard()
        with ExitStack() as stack:
            for engine in self.engines:
                stack.enter_context(engine.regrouping(workers))
            yield
        self.buffers.restart_stream()
        for parts in map(job_parts_of, self.engines):
            if parts.loaded_extras is not None:
                parts.loaded_extras = {
                    name: each for name, each in parts.loaded_extras.items() if name != "buffer_stream"
                }

    def counts(self) -> dict[str, Any]:
        """What decides on later collectives, and so must be the same on a rank that joins."""
        parts, watchdog = self._parts_with_state(), cast(Watchdog, self.topology.world.watchdog)
        states = {name: parts[name].state_dict() for name in ("scaler", "skipped_steps") if parts[name] is not None}
        return {"parts": states, "watchdog": [watchdog.steps, watchdog.sharded_passes]}

    def load_counts(self, counts: Mapping[str, Any]) -> None:
        watchdog = cast(Watchdog, self.topology.world.watchdog)
        watchdog.steps, watchdog.sharded_passes = counts["watchdog"]
        for name, state in counts["parts"].items():
            if state:
                self._parts_with_state()[name].load_state_dict(state)
        self.buffers.replace_set_aside(None)
        self.holds_average = True

    def all_arrive(self, topic: str) -> bool:
        """Whether all ranks are at this point. It never hangs if they are not."""
        ours = context.current()
        return self.topology.world.size == 1 or (
            ours is not None and ours.barrier.propose(topic, self._sit_out_if_not_finite)
        )

    def gather_if_all_arrive(self, topic: str, item: Any) -> list[Any]:
        return self.topology.world.all_gather_object(item) if self.all_arrive(topic) else [item]

    def require(self, occasion: str) -> None:
        """Stop the job unless all ranks come to this point after the same step."""
        ours = context.current()
        if ours is not None:
            ours.barrier.require(occasion, lambda: self.sit_out_skipped_steps(self._skipped.unused()))

    def swap_in_average(self, occasion: str | None = None, verify: bool = False) -> bool:
        """Give all ranks the same weights, and until :meth:`restore_local` the same buffers. Returns whether they do.

        With an ``occasion``, all ranks must come. Without one, a rank that is here alone gets the last agreed weights.
        With ``verify``, the ranks compare their weights even if no step has parted them, as the script may have.
        """
        if occasion is not None:
            self.require(occasion)
        elif self.is_synchronized and not verify:
            return True
        elif not self.all_arrive(_AVERAGING):
            self.show_agreed_weights()
            return False
        self._reshard()
        engines, world = self.engines, self.topology.world
        # After a load, a rank that ran a training pass of its own is the only one to know that the weights differ.
        if self.weights_may_differ and not all(world.all_gather_object(all(each.is_synchronized for each in engines))):
            self._restore_local_weights()
            for engine in engines:
                engine.swap_in_average()
        if weights_differ(engines, self.topology):
            copy_rank_0s_weights(engines, self.topology)
        self.buffers.swap_in_rank_0s()
        self.holds_average = True
        self.show_agreed_weights()
        return True

    def show_agreed_weights(self, optimizers: Sequence[Optimizer] | None = None) -> None:
        """Have the model hold the weights that the workers last agreed on, until :meth:`restore_local`. Local."""
        if not (self.takes_local_steps and self._is_told_of_passes) or self._optimizers_overlap():
            return
        self._reshard()
        self._shows_agreed = True
        for engine in _with_local_steps(self.optimizers if optimizers is None else optimizers):
            engine.show_agreed_weights()

    def agreed_weights_of(self, param: Tensor) -> Tensor:
        """This rank's shard of them, also while the parameter holds the worker's own."""
        anchors = (engine.hidden_agreed_weights(param) for engine in _with_local_steps(self.optimizers))
        return next((anchor for anchor in anchors if anchor is not None), local(param))

    @property
    def _is_told_of_passes(self) -> bool:
        """Whether :meth:`restore_local` can be counted on before the next gradient."""
        return True

    def _optimizers_overlap(self) -> bool:
        """Each would then have other agreed weights for one parameter."""
        held = [set(_params(optimizer)) for optimizer in self.optimizers] if len(self.optimizers) > 1 else []
        return sum(map(len, held)) > len(set().union(*held))

    @property
    def is_synchronized(self) -> bool:
        return self.holds_average or (not self.buffers.are_any and all(each.is_synchronized for each in self.engines))

    def restore_local(self) -> None:
        """Call it before each training forward pass. Local."""
        if self.holds_average or self._shows_agreed:
            self._reshard()
        self._shows_agreed = False
        self._restore_local_weights()
        self._restore_extras()
        self.buffers.restore_local()
        if self.holds_average:  # the script may have loaded or moved the model since the last step
            self.buffers.note_current_values()
        self.holds_average = False

    def note_forward_pass(self) -> None:
        if self._lone_saves is not None:
            self._lone_saves.note_forward_pass()

    def holds_shards_alone(self) -> bool:
        """Whether the worker's other ranks have gone on. A sharded model's ``state_dict`` is then whole on this one."""
        return self._lone_saves is not None and self._lone_saves.is_alone()

    def begin_save(self) -> bool:
        """Call it before any ``state_dict`` is taken. Returns whether all ranks take part."""
        is_alone = self.holds_shards_alone()
        is_together = not is_alone and self.swap_in_average(verify=True) and self.all_arrive("a save")
        self._is_saving_together = is_together
        if is_together and self.membership is not None:
            self.membership.regroup_if_lost()
        watchdog = self.topology.world.watchdog
        if watchdog is not None and not is_together:
            watchdog.check_unless_raised()  # or a routine save would replace a whole checkpoint with a partial one
        if is_alone and self._lone_saves is not None:
            self._lone_saves.gather_optimizer_state()
        elif self._sharded_units and not is_together:
            raise RuntimeError(
                f"Rank {self.topology.world.rank} is saving without the others, but holds only its shards of the"
                " weights, so nothing is written. "
                + ((watchdog and watchdog.cause) or "Save on every rank, or on rank 0.")
            )
        extras: dict[str, Any] = {
            name: part.state_dict() if part else {} for name, part in self._parts_with_state().items()
        }
        extras["buffers"] = self.buffers.set_aside
        for engine in self.engines:
            job_parts_of(engine).set_extras(extras, engine.steps)
        return is_together

    def try_save(self, write: Callable[[], object]) -> bool:
        """False if a worker was lost meanwhile, so that the save must be made again, from its start.

        Nothing is written where the job may be going on without this rank.
        """
        if self.membership is None:
            write()
        elif self.membership.world.may_write():
            try:
                write()
            except SaveInterrupted:
                return False
            return not self._is_saving_together or self.membership.world.is_whole()
        return True

    def finish(self, occasion: str | None = None) -> None:
        """Training has ended: complete what is under way, and :meth:`swap_in_average`."""
        if occasion is not None:
            self.require(occasion)
        self._reshard()
        for engine in self.engines:
            engine.finish()
            self.holds_average &= engine.is_synchronized
        self.swap_in_average(verify=True)

    def release(self) -> None:
        """The models are the user's again, and the ranks may part."""
        self.meter.stop()
        if self.membership is not None:
            self.membership.close()
        self._let_go_of_models()
        for engine in self.engines:
            engine.release_buffers()  # so that moving the state to the CPU frees the device
        watchdog = self.topology.world.watchdog
        if watchdog is not None:
            watchdog.is_armed = False

    def _let_go_of_models(self) -> None:
        self._patches.close()
        self._watches_zero_grad = False
        self._unheld.forget()
        for model in self.models:
            replicas.release(model)

    def _shared_parameters(self, awaits_models: bool = True) -> set[Tensor] | None:
        """None if nothing says yet. With one rank, Accelerate wraps no model."""
        if not self.models and (awaits_models or self.topology.world.size == 1):
            return None
        return replicas.shared_parameters()

    def _free_to_step(self) -> Collection[Tensor]:
        """With no optimizer at all, the script has forgotten to hand its own over, and would only run DDP."""
        return self._unheld.averaged() if self.optimizers else ()

    def _reshard(self) -> None:
        """After an evaluation FSDP2 keeps gathered weights, which would not follow a change to the shards."""
        for unit in self._sharded_units:
            unit.reshard()

    def _restore_local_weights(self) -> None:
        for engine in reversed(self.engines):
            engine.restore_local()

    def _restore_extras(self) -> None:
        for parts in map(job_parts_of, self.engines):
            extras, parts.loaded_extras = parts.loaded_extras, None
            if extras is not None:
                self.buffers.replace_set_aside(extras.get("buffers"))
                for name, part in self._parts_with_state().items():
                    if part is not None and extras.get(name):
                        part.load_state_dict(extras[name])

    def _parts_with_state(self) -> dict[str, Any]:
        return {"scaler": self._scaler(), "buffer_stream": self.buffers.stream, "skipped_steps": self._skipped}

    def _trained_parameters(self) -> set[Tensor] | None:
        """None with shards, of which none may be replaced by another rank's."""
        return None if self._sharded_units else {param for each in self.optimizers for param in _params(each)}

    def _before_exit(self) -> None:
        """A script may export its model on rank 0 after the other ranks have run out of script."""
        ours, may_export = context.current(), self.weights_may_differ and not self.is_synchronized
        if may_export and ours and ours.barrier.is_wanted_before_leaving(_AVERAGING):
            self.swap_in_average()


def _before_exit(reference: "ref[Job]") -> None:
    job = reference()
    if job is not None:
        job._before_exit()


def _before_zero_grad(reference: "ref[Job]", params: Iterable[Tensor]) -> None:
    job = reference()
    # An optimizer that clears the gradients in its own step has used them.
    if job is not None and job._skipped.awaits_step and not job._is_stepping and context.current() is not None:
        job.sit_out_skipped_steps(params)


def takes_local_steps(options: Options) -> bool:
    return issubclass(OPTIMIZERS[options.method]._engine_class, LocalStepsEngine)


def _with_local_steps(optimizers: Iterable[Optimizer]) -> list[LocalStepsEngine]:
    return [engine for engine in map(engine_of, optimizers) if isinstance(engine, LocalStepsEngine)]


def _params(optimizer: Optimizer) -> list[Tensor]:
    return tensors_of(optimizer.param_groups)
