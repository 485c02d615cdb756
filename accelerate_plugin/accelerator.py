"""The ``Accelerator`` methods that the plugin changes. An instance without the plugin goes straight to the original."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, utils
from accelerate.local_sgd import LocalSGD
from torch.nn import Module
from torch.optim import Optimizer

from accelerate_plugin import checkpoints, elastic, local_metrics, patches, schedule
from accelerate_plugin.contract import refusal
from accelerate_plugin.patches import Original, unwrap, wrap
from accelerate_plugin.session import Session, job_of, require_session, session_of
from accelerate_plugin.wrappers import UNEVEN_INPUTS, PreparedOptimizer, Replica
from lightning_demo.distributed.elastic.process_group import is_joining
from lightning_demo.options import switch
from lightning_demo.replicas import sharding
from lightning_demo.replicas.node_replica import NodeReplica, shares_buffers
from lightning_demo.sync.engine import has_engine
from lightning_demo.torch_patches import is_dtensor, uncompiled

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def extend_accelerator(session: Session) -> None:
    """For as long as any session lives. A script may still save or train after ``end_training``."""
    _sessions.add(session)
    weakref.finalize(session, _restore_if_unused).atexit = False
    wrap(Accelerator, **_METHODS)
    wrap(LocalSGD, init=_refuse_local_sgd)


def _restore_if_unused() -> None:
    if not list(_sessions):
        unwrap(Accelerator, **_METHODS)
        unwrap(LocalSGD, init=_refuse_local_sgd)


def _with_plugin_only(around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(around)
    def choose(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        if session_of(accelerator) is None:
            return original(accelerator, *args, **kwargs)
        return around(original, accelerator, *args, **kwargs)

    return choose


def _prepare(original: Original, accelerator: Any, *items: Any, **kwargs: Any) -> Any:
    for item in items:
        if isinstance(item, Module):  # whatever the order, optimizers must find the shards
            _shard(accelerator, item)
    if len(items) < 2 or kwargs.get("device_placement") is not None:
        return original(accelerator, *items, **kwargs)
    # Optimizers go after the models, which say what is shared between the ranks.
    order = sorted(range(len(items)), key=lambda place: not isinstance(items[place], Module))
    prepared = original(accelerator, *(items[place] for place in order), **kwargs)
    return tuple(prepared[order.index(place)] for place in range(len(items)))


def _shard(accelerator: Any, model: Module) -> None:
    session = require_session(accelerator)
    if not session.shards or isinstance(uncompiled(model), Replica):
        return
    trained = {p for each in patches.prepared_optimizers(accelerator) for g in each.param_groups for p in g["params"]}
    if not sharding.is_sharded(model) and trained & set(model.parameters()):
        raise RuntimeError("The shard option needs you to prepare the model before its optimizer, or both in one call.")
    mesh = sharding.device_mesh(accelerator.device, accelerator.local_process_index, session.job_options)
    sharding.shard(uncompiled(model), mesh, session.job_options)


def _prepare_model(
    original: Original,
    accelerator: Any,
    model: Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Module:
    _shard(accelerator, model)
    is_wrapped = isinstance(uncompiled(model), Replica | NodeReplica)
    if is_wrapped:
        patches.set_prepared(model, True)
        _take_back(accelerator, uncompiled(model).get_submodule("module"))
    trains = any(param.requires_grad for param in model.parameters())
    # Stock Accelerate leaves a frozen model unwrapped, except on CPUs, where DDP refuses it.
    if is_wrapped or evaluation_mode or not trains or accelerator.distributed_type == utils.DistributedType.NO:
        return original(accelerator, model, device_placement, is_wrapped or evaluation_mode or not trains)
    handler = accelerator.ddp_handler
    if handler is not None and handler.comm_hook != utils.DDPCommunicationHookType.NO:
        raise ValueError(f"{refusal('a DDP communication hook')} Remove comm_hook from DistributedDataParallelKwargs.")

    # Evaluation mode does everything but DDP. Compiling has to wait, since it goes outside that wrapper.
    with _compiling_postponed(accelerator) as compile_model:
        inner = original(accelerator, model, device_placement, evaluation_mode=True)
    patches.set_prepared(inner, False)
    job, arguments = require_session(accelerator).job, _ddp_arguments(accelerator)
    job.add_model(inner, share_buffers=shares_buffers(arguments))
    if job.topology.intra_node.size > 1 and not sharding.is_sharded(inner):
        prepared = compile_model(NodeReplica(inner, job.topology.intra_node, **arguments))
    else:
        prepared = compile_model(Replica(inner, next(inner.parameters()).device))
    patches.set_prepared(prepared, True)
    return prepared


def _take_back(accelerator: Any, inner: Module) -> None:
    """A model keeps its wrapper through ``free_memory``, which empties the job."""
    job = require_session(accelerator).job
    if inner not in job.models:
        job.add_model(inner, share_buffers=shares_buffers(_ddp_arguments(accelerator)))


def _ddp_arguments(accelerator: Any) -> dict[str, Any]:
    return {} if accelerator.ddp_handler is None else accelerator.ddp_handler.to_kwargs()


@contextmanager
def _compiling_postponed(accelerator: Any) -> Iterator[Callable[[Module], Any]]:
    dynamo = accelerator.state.dynamo_plugin
    backend, dynamo.backend = dynamo.backend, utils.DynamoBackend.NO

    def compile_model(model: Module) -> Any:
        if backend == utils.DynamoBackend.NO:
            return model
        compiler = utils.compile_regions if getattr(dynamo, "use_regional_compilation", False) else torch.compile
        return compiler(model, **dynamo.to_kwargs())

    try:
        yield compile_model
    finally:
        dynamo.backend = backend


def _prepare_optimizer(original: Original, accelerator: Any, optimizer: Optimizer, device_placement: Any = None) -> Any:
    if isinstance(optimizer, PreparedOptimizer):
        patches.set_prepared(optimizer, True)
        return original(accelerator, optimizer, device_placement)
    session = require_session(accelerator)
    if optimizer.state and not has_engine(optimizer) and not session.shards:
        optimizer.load_state_dict(optimizer.state_dict())  # which moves the state to its parameters' device
    line, setting = session.job.take_over(optimizer), switch.requested()
    source = "turned it on" if session.is_from_environment else "is not used, as the script or its config file chose"
    accelerator.print(f"{line} {setting} {source}." if setting else line)
    # Our state follows the parameters by itself, and placing it would take a round trip through state_dict.
    prepared = original(accelerator, optimizer, device_placement=False)
    patches.change_class(prepared, PreparedOptimizer)
    prepared.session = session
    return prepared


def _prepare_data_loader(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    prepared = original(accelerator, *args, **kwargs)
    elastic.refuse_dispatcher(prepared)
    return prepared


def _save_state(original: Original, accelerator: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    job, folders = job_of(accelerator), [output_dir]
    if job is None:
        return original(accelerator, output_dir, *args, **kwargs)
    while not job.try_save(lambda: folders.append(_write_state(original, accelerator, output_dir, *args, **kwargs))):
        require_session(accelerator).has_resumed = True  # so that an unfinished folder's number is passed over
    return folders[-1]


def _write_state(original: Original, accelerator: Any, output_dir: Any, *args: Any, **kwargs: Any) -> Any:
    project = accelerator.project_configuration
    save = checkpoints.FolderSave(accelerator, project.save_on_each_node)
    staging, limit = None, project.total_limit
    if project.automatic_checkpoint_naming and (limit is not None or require_session(accelerator).has_resumed):
        save.number_after_the_newest()
    # The checkpoint that is there must survive a kill.
    if output_dir is not None and not project.automatic_checkpoint_naming and checkpoints.holds_checkpoint(output_dir):
        output_dir = save.beside(output_dir) if save.is_after_failure else output_dir
        staging = save.stage(Path(output_dir), Path(output_dir))

    # In a hook, since Accelerate may choose the folder.
    def write_ours(models: list[Module], weights: list[Any], to: str) -> None:
        save.write_ours(output_dir if staging else to, weights, main_folder=to)

    project.total_limit = None
    try:
        with accelerator.register_save_state_pre_hook(write_ours), require_session(accelerator).saving_state():
            folder = original(accelerator, str(staging) if staging else output_dir, *args, **kwargs)
    finally:
        project.total_limit = limit
    folder = Path(output_dir) if staging else folder
    save.complete(folder)
    if project.automatic_checkpoint_naming and not save.is_after_failure:
        save.keep_newest(accelerator.project_dir, limit)
    return folder


def _load_state(original: Original, accelerator: Any, input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
    require_session(accelerator).has_resumed = True
    if is_joining():  # it is about to get newer state, and the job may be writing to that folder
        return None
    if input_dir is not None:
        checkpoints.finish_interrupted_save(accelerator, input_dir)
    elif accelerator.project_configuration.automatic_checkpoint_naming:
        input_dir = checkpoints.newest_completed(accelerator)
    folders: list[str] = []

    def read_ours(models: list[Module], folder: str) -> None:
        folders.append(folder)
        checkpoints.load_shards(models, folder)

    with (
        accelerator.register_load_state_pre_hook(read_ours),
        schedule.keeping_schedulers(accelerator, lambda: folders[0]),
        checkpoints.loading(accelerator, lambda: folders[0]),
    ):
        return original(accelerator, input_dir, *args, **kwargs)


def _get_state_dict(original: Original, accelerator: Any, model: Module, *args: Any, **kwargs: Any) -> Any:
    if require_session(accelerator).is_saving_state or not sharding.is_sharded(model):
        return original(accelerator, model, *args, **kwargs)
    job = job_of(accelerator)
    if job and job.holds_shards_alone():
        return original(accelerator, model, *args, **kwargs)
    if job:
        job.swap_in_average("a call to get_state_dict() or save_model()")
    return sharding.whole_state_dict(accelerator.unwrap_model(model, keep_torch_compile=False))


def _clip_grad_norm_(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    norm = original(accelerator, *args, **kwargs)
    return norm.full_tensor() if is_dtensor(norm) else norm


def _backward(original: Original, accelerator: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
    job = job_of(accelerator)
    if job:
        job.before_backward(loss, 1 / accelerator.gradient_accumulation_steps)
    original(accelerator, loss, *args, **kwargs)
    if job:
        job.after_backward()


def _wait_for_everyone(original: Original, accelerator: Any) -> Any:
    job = job_of(accelerator)
    if job:
        job.before_barrier()
    return original(accelerator)


def _init_trackers(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if not accelerator.is_main_process:  # under min_workers, it may be later
        require_session(accelerator).start_trackers = functools.partial(
            original, weakref.proxy(accelerator), *args, **kwargs
        )
    return original(accelerator, *args, **kwargs)


def _log(
    original: Original,
    accelerator: Any,
    values: dict[str, Any],
    step: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # The figures ride on the script's own records, so they share its step axis.
    session = require_session(accelerator)
    if session.start_trackers is not None and accelerator.is_main_process:
        session.start_trackers()
        session.start_trackers = None
    session.logged_steps, session.last_log_step = session.savings.totals()["steps"], step
    session.savings.add_logged(values)
    return original(accelerator, {**session.savings.figures(), **values}, step, *args, **kwargs)


def _end_training(original: Original, accelerator: Any) -> Any:
    session = require_session(accelerator)
    steps = int(session.savings.totals()["steps"])
    if steps != session.logged_steps:
        accelerator.log({}, step=steps if session.last_log_step is None else session.last_log_step)
    job = job_of(accelerator)
    if job:
        job.finish()
        job.release()
        session.savings.collect(job.optimizers)
    session.report.show()
    return original(accelerator)


def _free_memory(original: Original, accelerator: Any, *objects: Any) -> Any:
    job = job_of(accelerator)
    if job:
        require_session(accelerator).savings.collect(job.optimizers)
        job.forget()
    return original(accelerator, *objects)


def _join_uneven_inputs(original: Original, accelerator: Any, joinables: Any, even_batches: bool | None = None) -> Any:
    if accelerator.use_distributed and (not accelerator.even_batches or even_batches is False):
        raise RuntimeError(UNEVEN_INPUTS)
    return nullcontext()  # with even batches there is nothing to join


def _refuse_local_sgd(original: Original, local_sgd: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    original(local_sgd, accelerator, *args, **kwargs)
    if local_sgd.enabled and session_of(accelerator) is not None:
        raise ValueError(f"{refusal('LocalSGD')} Remove it, or pass it enabled=False.")


_METHODS = {
    around.__name__.strip("_"): _with_plugin_only(around)
    for around in (
        _prepare,
        _prepare_model,
        _prepare_optimizer,
        _prepare_data_loader,
        _init_trackers,
        _save_state,
        _load_state,
        _get_state_dict,
        _clip_grad_norm_,
        _backward,
        _wait_for_everyone,
        _log,
        _end_training,
        _free_memory,
        _join_uneven_inputs,
        local_metrics.gather,
        local_metrics.gather_for_metrics,
    )
}
