"""The ``Accelerator`` methods that DeMo changes. An instance without the plugin goes straight to the original."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator, utils
from accelerate.local_sgd import LocalSGD
from torch.nn import Module
from torch.optim import Optimizer

from accelerate_plugin import private
from accelerate_plugin.checkpoints import loading_workers, save_workers
from accelerate_plugin.contract import refusal
from accelerate_plugin.patching import wrap
from accelerate_plugin.session import require_session, session_of
from accelerate_plugin.wrappers import UNEVEN_INPUTS, PreparedOptimizer, Replica
from lightning_demo.optim.replicas import replicate
from lightning_demo.optim.takeover import take_over

Original = Callable[..., Any]


def extend_accelerator() -> None:
    for name, around in _METHODS.items():
        wrap(Accelerator, name, around)
    wrap(LocalSGD, "__init__", _refuse_local_sgd)


def _with_plugin_only(around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(around)
    def choose(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        if session_of(accelerator) is None:
            return original(accelerator, *args, **kwargs)
        return around(original, accelerator, *args, **kwargs)

    return choose


def _prepare_model(
    original: Original,
    accelerator: Any,
    model: Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Module:
    is_wrapped = isinstance(private.uncompiled(model), Replica)
    if is_wrapped:
        private.set_prepared(model, True)
    trains = any(param.requires_grad for param in model.parameters())
    # Stock Accelerate leaves a frozen model unwrapped, except on CPUs, where DDP refuses it.
    if is_wrapped or evaluation_mode or not trains or accelerator.distributed_type == utils.DistributedType.NO:
        return original(accelerator, model, device_placement, evaluation_mode or not trains)
    handler = accelerator.ddp_handler
    if handler is not None and handler.comm_hook != utils.DDPCommunicationHookType.NO:
        raise ValueError(f"{refusal('a DDP communication hook')} Remove comm_hook from DistributedDataParallelKwargs.")

    # Evaluation mode does everything but DDP. Compiling has to wait, since it goes outside that wrapper.
    with _compiling_postponed(accelerator) as compile_model:
        inner = original(accelerator, model, device_placement, evaluation_mode=True)
    private.set_prepared(inner, False)
    replicate(inner)
    prepared = compile_model(Replica(inner, next(inner.parameters()).device))
    private.set_prepared(prepared, True)
    return prepared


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
        private.set_prepared(optimizer, True)
        return original(accelerator, optimizer, device_placement)
    session = require_session(accelerator)
    accelerator.print(take_over(optimizer, session.options))
    # DeMo keeps its state with the parameters itself, and placing it would take a round trip through state_dict.
    prepared = original(accelerator, optimizer, device_placement=False)
    prepared.__class__, prepared.savings = PreparedOptimizer, session.savings
    return prepared


def _save_state(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    folder = original(accelerator, *args, **kwargs)
    save_workers(accelerator, folder)
    return folder


def _load_state(original: Original, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    folders: list[str] = []  # Accelerate may choose it
    with (
        accelerator.register_load_state_pre_hook(lambda _, folder: folders.append(folder)),
        loading_workers(accelerator, lambda: folders[0]),
    ):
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
    session.logged_steps, session.last_log_step = session.savings.totals()["steps"], step
    return original(accelerator, {**session.savings.figures(), **values}, step, *args, **kwargs)


def _end_training(original: Original, accelerator: Any) -> Any:
    session = require_session(accelerator)
    steps = int(session.savings.totals()["steps"])
    if steps != session.logged_steps:
        accelerator.log({}, step=steps if session.last_log_step is None else session.last_log_step)
    session.report.show()
    return original(accelerator)


def _join_uneven_inputs(original: Original, accelerator: Any, joinables: Any, even_batches: bool | None = None) -> Any:
    if accelerator.use_distributed and (not accelerator.even_batches or even_batches is False):
        raise RuntimeError(UNEVEN_INPUTS)
    return nullcontext()  # with even batches there is nothing to join


def _refuse_local_sgd(original: Original, local_sgd: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    original(local_sgd, accelerator, *args, **kwargs)
    if local_sgd.enabled and session_of(accelerator) is not None:
        raise ValueError(f"{refusal('LocalSGD')} Remove it, or pass it enabled=False.")


_METHODS = {
    around.__name__.removeprefix("_"): _with_plugin_only(around)
    for around in (
        _prepare_model,
        _prepare_optimizer,
        _save_state,
        _load_state,
        _log,
        _end_training,
        _join_uneven_inputs,
    )
}
