"""DeMo and MT-DAO for a script that uses ``DistributedDataParallel`` itself.

Run it with ``LIGHTNING_DEMO=demo``, or call :func:`enable` at its top. Nothing else in the script changes.
"""

import gc
import inspect
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_demo import ddp_patches
from lightning_demo.ddp_patches import wrap_method
from lightning_demo.job import request
from lightning_demo.options import check_choice, switch
from lightning_demo.options.job import METHODS, split_options
from lightning_demo.options.trial import Trial
from lightning_demo.wrapping import wrap, wrap_everywhere

if TYPE_CHECKING:
    from lightning_demo.job.plain import PlainJob

__all__ = ["disable", "enable"]

Original = Callable[..., Any]

_REFUSED_OPTIONS = {
    "shard": "DistributedDataParallel holds the whole model. To shard it, use Fabric or Accelerate",
    "local_metrics": "it is for Accelerate's gathers",
    "rank_files": "the script writes its own files. To keep all ranks' states, save a file on each rank",
}
_REFUSED_ARGUMENTS = ("delay_all_reduce_named_params", "mixed_precision")

_front_end: "_FrontEnd | None" = None


def enable(method: Literal["demo", "mtdao"] = "demo", **options: Any) -> None:
    """Train every model that is wrapped in ``DistributedDataParallel`` from here on with this method.

    Call it in every process, before a checkpoint is loaded. It takes the place of ``LIGHTNING_DEMO``.

    .. code-block:: python

        lightning_demo.ddp.enable("demo", topk=32)

    Args:
        method: ``"demo"`` or ``"mtdao"``.
        **options: See :class:`~lightning_demo.options.DeMoOptions` or :class:`~lightning_demo.options.MTDAOOptions`,
            and :class:`~lightning_demo.options.job.JobOptions`.
    """
    check_choice("method", method, tuple(METHODS))
    _refuse_options(split_options(METHODS[method], options)[1])
    if _front_end is not None and _front_end.job is not None:
        raise RuntimeError("A model is already being trained with a method. Call disable() on every rank first.")
    _start(method, options, "lightning_demo.ddp.enable() was called")


def disable() -> None:
    """End the job, as ``destroy_process_group()`` does, and leave torch as it was. Call it on every rank.

    The models and optimizers can still be evaluated and saved. To train on, build a new wrapper and a new optimizer.
    """
    global _front_end
    front_end, _front_end = _front_end, None
    if front_end is not None:
        front_end.close()


def follow_switch() -> None:
    """What the start-up hook calls in a process that has ``LIGHTNING_DEMO``."""
    if _front_end is None and switch.requested():
        options, job_options = switch.read_options()
        _start(options.method, vars(options) | vars(job_options), f"{switch.requested()} is set")


def _start(method: str, keywords: dict[str, Any], asked_by: str) -> None:
    global _front_end
    disable()
    trial = Trial.current()
    if trial is None:
        _front_end = _FrontEnd(method, keywords, asked_by)
    elif not trial.is_ddp:
        _front_end = _FrontEnd(*trial.choose(method, keywords), asked_by)


def _refuse_options(job_options: Any) -> None:
    for name, reason in _REFUSED_OPTIONS.items():
        if getattr(job_options, name):
            raise ValueError(f"Remove the option {name} for a plain DistributedDataParallel script: {reason}.")


class _KnownOptimizers:
    """The script's optimizers. Until one is taken over it drops our part of a checkpoint, so that is kept here."""

    def __init__(self) -> None:
        self._loaded: WeakKeyDictionary[Optimizer, dict[str, Any] | None] = WeakKeyDictionary()
        for each in gc.get_objects():
            if issubclass(type(each), Optimizer) and "param_groups" in vars(each):
                self.add(each)

    def all(self) -> list[Optimizer]:
        return list(self._loaded)

    def add(self, optimizer: Optimizer) -> None:
        self._loaded[optimizer] = None
        wrap_method(optimizer, "load_state_dict", self._load)

    def pop_loaded(self, optimizer: Optimizer) -> dict[str, Any] | None:
        loaded, self._loaded[optimizer] = self._loaded_by(optimizer), None
        return loaded

    def _load(self, original: Original, optimizer: Optimizer, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        from lightning_demo.sync.checkpoint import KEY
        from lightning_demo.sync.engine import has_engine

        result = original(optimizer, state_dict, *args, **kwargs)
        self._loaded[optimizer] = None
        if KEY in state_dict and not has_engine(optimizer):
            self._loaded[optimizer] = dict(state_dict)
            wrap_method(optimizer, "state_dict", self._save)
        return result

    def _save(self, original: Original, optimizer: Optimizer) -> Any:
        return self._loaded_by(optimizer) or original(optimizer)

    def _loaded_by(self, optimizer: Optimizer) -> dict[str, Any] | None:
        """With the script's changes since, such as a new learning rate."""
        loaded = self._loaded[optimizer]
        if loaded is None or "param_groups" not in loaded:  # a wrapper may have a format of its own
            return loaded
        return {**loaded, "param_groups": type(optimizer).state_dict(optimizer)["param_groups"]}


class _FrontEnd:
    """The first DDP wrapper starts a job, which lasts as long as the process group.

    Every process that imports torch under ``LIGHTNING_DEMO`` builds one, so the job's code is imported only then.
    """

    def __init__(self, method: str, keywords: dict[str, Any], asked_by: str) -> None:
        self._options, self._job_options = split_options(METHODS[method], keywords)
        self._asked_by = asked_by
        self.job: PlainJob | None = None
        self._optimizers = _KnownOptimizers()
        self._wrappers: WeakSet[DistributedDataParallel] = WeakSet()  # of the job
        self._patches, self._job_patches = ExitStack(), ExitStack()
        self._patches.enter_context(wrap(Optimizer, "__init__", self._build_optimizer))
        self._patches.enter_context(wrap(DistributedDataParallel, "__init__", self._build_wrapper))
        if self._job_options.min_workers is not None:
            from lightning_demo.distributed.elastic.process_group import making_elastic_groups

            self._patches.enter_context(making_elastic_groups(self._options, self._job_options))
        request.expect_job(asked_by)

    def close(self) -> None:
        request.cancel()
        with self._patches:
            self._end_job()
        for optimizer in self._optimizers.all():
            ddp_patches.unwrap_methods(optimizer)

    def _build_optimizer(self, original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers.add(optimizer)
        self._follow_steps()

    def _build_wrapper(self, original: Original, wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        """It stays DDP, with all its arguments and ``no_sync``, but among the ranks of one worker."""
        from lightning_demo.replicas import unheld
        from lightning_demo.replicas.node_replica import WITHOUT_BROADCASTS, NodeReplica

        if isinstance(wrapper, NodeReplica):  # another front end's
            original(wrapper, *args, **kwargs)
            return
        _, *given = inspect.signature(original).bind(wrapper, *args, **kwargs).arguments.items()
        arguments = {name: value for name, value in given if value is not None}
        self._check_usable(arguments)
        module, group = arguments["module"], _group_in(arguments)
        if self.job is None:
            self._start_job(next(module.parameters(), torch.empty(0)).device)
        assert self.job is not None
        own_group = self.job.add_ddp_model(module, arguments)
        for name in ("device_mesh", "broadcast_buffers"):
            arguments.pop(name, None)
        original(wrapper, **{**arguments, **WITHOUT_BROADCASTS, "process_group": own_group})
        wrapper.process_group = group  # the script may use it for its metrics; the reducer has its own reference
        unheld.follow_no_sync(wrapper)
        self._wrappers.add(wrapper)
        self._follow_steps()

    def _check_usable(self, arguments: dict[str, Any]) -> None:
        title = self._options.title
        if ddp_patches.is_run_by_a_trainer(arguments["module"]):
            raise TypeError(
                f"{self._asked_by}, but this Trainer was given a DDP strategy of its own. Pass"
                f" strategy={self._options.method!r} instead."
            )
        _refuse_options(self._job_options)
        for name in arguments.keys() & _REFUSED_ARGUMENTS:
            raise TypeError(f"{title} replaces the all-reduce that DDP's {name} would change. Remove it.")
        ranks = dist.get_world_size(_group_in(arguments))
        if ranks != dist.get_world_size():
            raise ValueError(
                f"{title} keeps one model equal on all {dist.get_world_size()} ranks, but this DistributedDataParallel"
                f" spans {ranks} of them. It cannot be combined with tensor or pipeline parallelism."
            )

    def _start_job(self, device: torch.device) -> None:
        from lightning_demo.job.plain import PlainJob

        self.job = job = PlainJob(self._options, self._job_options, device)
        job.before_joining = lambda: self._take_over_new_optimizers(is_at_step=True)
        for patch in (
            wrap(DistributedDataParallel, "forward", self._forward),
            wrap(DistributedDataParallel, "register_comm_hook", self._register_comm_hook),
            wrap(Join, "__init__", self._join),
            wrap(torch.autograd, "backward", partial(_backward, job)),
            ddp_patches.remembering_unscaled_losses(),
            wrap(torch.amp.GradScaler, "step", self._step_under_scaler),
            wrap(torch.amp.GradScaler, "update", job.update_scaler),
            wrap_everywhere(dist.barrier, self._barrier),
            wrap_everywhere(dist.destroy_process_group, self._destroy_process_group),
        ):
            self._job_patches.enter_context(patch)

    def _end_job(self) -> None:
        job, self.job = self.job, None
        self._job_patches.close()
        self._wrappers.clear()
        if job is not None:
            job.end()

    def _follow_steps(self) -> None:
        """Early, since a script may keep a reference to ``step``, or run its first pass in a closure."""
        for optimizer in self._optimizers.all():
            if self.job is not None and self.job.trains(optimizer):
                wrap_method(optimizer, "step", self._step)

    def _take_over_new_optimizers(self, is_at_step: bool) -> None:
        job = self.job
        assert job is not None
        if job.to_take_over(self._optimizers.all()):
            gc.collect()  # so that no rank takes over one that the script has dropped
            new = job.to_take_over(self._optimizers.all())
            # A forward pass may be one rank's own, as for a summary of the model.
            for optimizer in new if new and (is_at_step or job.all_arrive_eventually("a new optimizer")) else ():
                job.take_over_and_load(optimizer, self._optimizers.pop_loaded(optimizer))
                self._follow_saves(optimizer)
        self._follow_steps()  # a change of class drops the wrapper

    def _follow_saves(self, optimizer: Optimizer) -> None:
        optimizer.register_state_dict_pre_hook(self._before_state_dict)
        if "state_dict" in vars(optimizer):  # it keeps its class, whose method may never run the hooks
            wrap_method(optimizer, "state_dict", self._state_dict)
        wrap_method(optimizer, "consolidate_state_dict", self._consolidate)

    def _before_state_dict(self, optimizer: Optimizer) -> None:
        self._state_dict(lambda _: None, optimizer)

    def _state_dict(self, original: Original, optimizer: Optimizer) -> Any:
        with nullcontext() if self.job is None else self.job.saving(optimizer):
            return original(optimizer)

    def _consolidate(self, original: Original, optimizer: Optimizer) -> None:
        if self.job is None:
            original(optimizer)
        else:
            self.job.consolidate(optimizer)

    def _forward(self, original: Original, wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            torch.compiler.disable(self._before_pass_with_gradients)(wrapper)
        return original(wrapper, *args, **kwargs)

    def _before_pass_with_gradients(self, wrapper: DistributedDataParallel) -> None:
        if self.job is not None and wrapper in self._wrappers:
            self._take_over_new_optimizers(is_at_step=False)
            self.job.expect_backward()

    def _step(self, original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(lambda: original(optimizer, *args, **kwargs), optimizer, None)

    def _step_under_scaler(
        self, original: Original, scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        return self._run_step(lambda: original(scaler, optimizer, *args, **kwargs), optimizer, scaler)

    def _run_step(self, step: Callable[[], Any], optimizer: Optimizer, scaler: Any) -> Any:
        if self.job is None or self.job.is_in_step:
            return step()
        if self.job.trains(optimizer):
            torch.compiler.disable(self._take_over_new_optimizers)(is_at_step=True)
        return self.job.step(step, optimizer, scaler)

    def _register_comm_hook(self, original: Original, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        if wrapper in self._wrappers:
            raise TypeError(
                f"{self._options.title} replaces the all-reduce that a communication hook changes. Remove it."
            )
        original(wrapper, *args, **kwargs)

    def _join(
        self, original: Original, join: Join, joinables: Any, enable: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        if enable and any(each in self._wrappers for each in joinables):
            raise RuntimeError(
                f"Every rank must take every step, so {self._options.title} cannot join uneven inputs. Give all ranks"
                " the same number of batches, as DistributedSampler does, and remove the join."
            )
        original(join, joinables, enable, *args, **kwargs)

    def _barrier(self, original: Original, group: Any = None, async_op: bool = False, *args: Any, **kwargs: Any) -> Any:
        if self.job is not None and group in (None, dist.group.WORLD) and not async_op:
            self.job.before_barrier()
        return original(group, async_op, *args, **kwargs)

    def _destroy_process_group(self, original: Original, group: Any = None) -> None:
        from lightning_demo.distributed import context

        if group in (None, dist.group.WORLD):
            self._end_job()
            context.leave()
        original(group)


def _backward(job: "PlainJob", original: Original, tensors: Any, *args: Any, **kwargs: Any) -> None:
    job.backward(partial(original, tensors, *args, **kwargs), ddp_patches.unscaled(tensors))


def _group_in(arguments: dict[str, Any]) -> Any:
    if "device_mesh" in arguments:
        return arguments["device_mesh"].get_group(0)
    return arguments.get("process_group", dist.group.WORLD)
