"""Every patch of torch and every use of its private names. test_private_hooks.py fails when one of them moves."""

import inspect
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache, partial, wraps
from types import FrameType, SimpleNamespace
from typing import Any
from weakref import WeakMethod

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from lightning_demo.versions import require
from lightning_demo.wrapping import wrap

_FOREACH = "add add_ addcdiv_ addcmul_ clamp_max_ clamp_min_ copy_ div div_ lerp mul mul_ neg norm sqrt sub sub_ zero_"
foreach = SimpleNamespace(**{name: require(torch, f"_foreach_{name}") for name in _FOREACH.split()})

# The second is its name in torch 2.4. A program that has imported neither has no DTensor, and is spared the import.
_DTENSOR_MODULES = ("torch.distributed.tensor", "torch.distributed._tensor")


def is_dtensor(tensor: Tensor) -> bool:
    if type(tensor) in (Tensor, torch.nn.Parameter):
        return False
    return any(isinstance(tensor, getattr(sys.modules.get(name), "DTensor", ())) for name in _DTENSOR_MODULES)


def shard_of(dtensor: Any) -> Tensor:
    return dtensor._local_tensor  # to_local() takes many times as long, for each parameter of each step


@cache
def has_onednn() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")


def uncompiled(module: Module) -> Module:
    return getattr(module, "_orig_mod", module)


def module_state(module: Module) -> dict[str, Any]:
    """What a plain module pickles."""
    return {name: value for name, value in vars(module).items() if name != "_compiled_call_impl"}


def persistent_buffers(model: Module) -> Iterator[tuple[str, Tensor]]:
    """Without a call to ``state_dict``, whose hooks may run collectives."""
    for name, buffer in model.named_buffers():
        owner, _, attribute = name.rpartition(".")
        if attribute not in model.get_submodule(owner)._non_persistent_buffers_set and is_addressable(buffer):
            yield name, buffer


def ignored_by_ddp(module: Module) -> list[str]:
    return sorted(getattr(module, "_ddp_params_and_buffers_to_ignore", None) or ())


def drop_reducer(ddp: DistributedDataParallel) -> None:
    """This also removes DDP's hooks from the parameters."""
    del ddp.reducer


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def timeout_of(group: Any) -> timedelta:
    options = (getattr(group._get_backend(device), "options", None) for device in group._device_types)
    return max((each._timeout for each in options if each is not None), default=timedelta())


def set_timeout(group: Any, timeout: timedelta) -> None:
    """Of the group's later collectives."""
    if not isinstance(group, PythonProcessGroup) and timeout_of(group) != timeout:
        (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(timeout, group)


def collectives_begun() -> int:
    """How many collectives this rank has started on the default group, whoever asked for them."""
    group: Any = dist.group.WORLD
    try:
        return 0 if group is None else int(group._get_sequence_number_for_group())
    except RuntimeError:  # a backend that does not count
        return 0


class PythonProcessGroup(dist.ProcessGroup):
    """What torch asks of a group that has no backend in C++, and the older names of three collectives."""

    def __init__(self, rank: int, size: int, backend: str, name: str) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._backend, self._name = backend, name

    def collectives_begun(self) -> int:
        raise NotImplementedError

    def getBackendName(self) -> str:
        return self._backend

    def getGroupName(self) -> str:
        return self._name

    @property
    def group_name(self) -> Any:
        return self._name

    def _set_group_name(self, name: str) -> None: ...

    def _set_group_desc(self, description: str) -> None: ...

    def _get_sequence_number_for_group(self) -> int:
        return self.collectives_begun()

    def _allgather_base(self, *args: Any, **kwargs: Any) -> Any:
        return self.all_gather_single(*args, **kwargs)

    def _reduce_scatter_base(self, *args: Any, **kwargs: Any) -> Any:
        return self.reduce_scatter_single(*args, **kwargs)

    def alltoall_base(self, *args: Any, **kwargs: Any) -> Any:
        return self.all_to_all_single(*args, **kwargs)


def announce_agents(store: dist.Store, ranks_of_each: Sequence[int]) -> None:
    """What torchrun's agents, all but the first, write to its store as they start."""
    for node, ranks in list(enumerate(ranks_of_each))[1:]:
        role = {"role": os.environ["ROLE_NAME"], "rank": node, "local_world_size": ranks}
        store.set(f"torchelastic/role_info/{node}", json.dumps(role))


def release_agents(store: dist.Store) -> None:
    """From the barrier at which torchrun's agents wait once their ranks have ended."""
    store.set("torchelastic/agent/terminal_state/last_member", "")


def samples_in(batch: Any) -> int:
    """The length of its first tensor that has one, or 0."""
    contents = dict(batch) if hasattr(batch, "keys") and not isinstance(batch, dict) else batch
    return next((len(each) for each in _tensors_in(contents) if each.ndim), 0)


def _tensors_in(item: Any) -> Iterator[Tensor]:
    """Also in a mapping that torch does not know, such as a tokenizer's batch."""
    for leaf in tree_leaves(item):
        if isinstance(leaf, Mapping):
            yield from _tensors_in(dict(leaf))
        elif isinstance(leaf, Tensor):
            yield leaf


class HookedOptimizer(Optimizer):
    """An optimizer with no update of its own: its step hooks do the work."""

    @Optimizer.profile_hook_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. Every rank must call it equally often."""
        with torch.enable_grad():
            return None if closure is None else closure()

    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]  # mark_stepped does the work of their wrapper

    def _patch_step_function(self) -> None:
        """torch would run the hooks around a subclass's ``step`` too, and so take two steps."""
        self._zero_grad_profile_name = f"Optimizer.zero_grad#{type(self).__name__}.zero_grad"

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return self._steps_after_overflow()

    def _steps_after_overflow(self) -> bool:
        """Whether a ``GradScaler`` should call ``step`` whatever it found, and leave the unscaling to it."""
        raise NotImplementedError


_TAKEN_OVER = (
    *("step", "state", "state_dict", "load_state_dict", "consolidate_state_dict", "__getstate__", "__setstate__"),
    *("_step_supports_amp_scaling", "_patch_step_function"),
)


def change_class(optimizer: Optimizer, cls: type[HookedOptimizer]) -> None:
    """Swap an optimizer's class, leaving the schedulers that were built on it working."""
    for name in _TAKEN_OVER:  # a step among these is a scheduler's wrapper of the old one
        vars(optimizer).pop(name, None)
    old = type(optimizer)
    if old.__module__.startswith("torch.optim."):
        optimizer.__class__ = cls
        return
    # Another package's class stays among the bases, as the script may call its other methods.
    ours = {name: inspect.getattr_static(cls, name) for name in _TAKEN_OVER}
    ours["__reduce__"] = lambda self: (object.__new__, (cls,), self.__getstate__())
    optimizer.__class__ = type(old)(cls.__name__, (old, cls), ours)  # type: ignore[misc]


def register_first_step_post_hook(optimizer: Optimizer, hook: Callable[..., None]) -> Any:
    """The script's own hooks must see the new weights, even those that were registered earlier."""
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
    return handle


def runs_step_hooks(optimizer: Optimizer) -> bool:
    """False if its class never called ``Optimizer.__init__``."""
    return "_optimizer_step_post_hooks" in vars(optimizer)


_HOOKED_STEP = Optimizer.profile_hook_step(lambda: None).__code__


def is_nested_step(optimizer: Optimizer) -> bool:
    """Called from a step hook. torch runs the hooks again when a subclass's ``step`` calls its parent's.

    Counting in the hooks would not do: a step that raises runs no post-hook, and all later ones would seem nested.
    """
    return sum(each.f_code is _HOOKED_STEP and each.f_locals.get("self") is optimizer for each in _callers()) > 1


def is_called_by_distributed_checkpoint() -> bool:
    """Its ``get_state_dict`` keeps only the ``state`` and the ``param_groups`` of an optimizer's state dict.

    It calls ``state_dict`` as a script does, with no argument or hook that would tell the two apart.
    """
    return any(each.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict" for each in _callers())


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()))


@contextmanager
def calling_before_zero_grad(callback: Callable[[Iterable[Tensor]], None]) -> Iterator[None]:
    """With the parameters of any optimizer or module. torch has no such hook, and the frameworks' proxies of an
    optimizer bypass an attribute of the instance.
    """

    def zero_grad(original: Callable[..., None], owner: Optimizer | Module, *args: Any, **kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            callback(owner.parameters() if isinstance(owner, Module) else _params_of(owner))
        original(owner, *args, **kwargs)

    with wrap(Optimizer, "zero_grad", zero_grad), wrap(Module, "zero_grad", zero_grad):
        yield


def _params_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"])


# For each kind of collective: the methods of a process group, under the names of several versions of torch, and the
# place of the argument that is sent.
COLLECTIVE_METHODS = {
    "all_reduce": (("allreduce", "allreduce_coalesced"), 0),
    "all_gather": (("allgather", "allgather_coalesced", "all_gather_single", "_allgather_base"), 1),
    "all_to_all": (("alltoall", "alltoall_base", "all_to_all_single"), 1),
    "reduce_scatter": (("reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base"), 1),
    **{kind: ((kind,), 0) for kind in ("broadcast", "reduce", "barrier", "send")},
    **{kind: ((kind,), 1) for kind in ("gather", "scatter")},
}


_collective_callers: list[object] = []


@contextmanager
def calling_around_collectives(around: Callable[[str, Any, list[Tensor], Callable[[], Any]], Any]) -> Iterator[None]:
    """With the kind, the group, what is sent, and the call itself. Only the latest caller is called.

    The methods are wrapped rather than torch.distributed's functions, which scripts and the compiler hold on to.
    """

    def collective(kind: str, place: int, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        start = partial(original, group, *args, **kwargs)
        if _collective_callers[-1:] != [around]:
            return start()
        sent = [each for each in tree_leaves(args[place : place + 1]) if isinstance(each, Tensor)]
        return around(kind, group, sent, start)

    with ExitStack() as stack:
        _collective_callers.append(around)
        stack.callback(_collective_callers.remove, around)
        for kind, (names, place) in COLLECTIVE_METHODS.items():
            for cls in (dist.ProcessGroup, *PythonProcessGroup.__subclasses__()):
                for name in vars(cls).keys() & names:
                    stack.enter_context(wrap(cls, name, partial(collective, kind, place)))
        yield


def call_after_backward(callback: Callable[[], None]) -> None:
    """From a hook in a backward pass: once it has ended, and DDP and FSDP2 have written their gradients."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))  # theirs may be queued later in the pass


@contextmanager
def replacing_clipping(
    by_norm: Callable[..., Any], by_value: Callable[..., Any], total_norm: Callable[..., Any]
) -> Iterator[None]:
    """Each replacement gets torch's own function as its first argument.

    Scripts import these functions by name, so the change is made inside them: in what their ``no_grad`` wrappers call.
    """
    replacements = {"clip_grad_norm_": by_norm, "clip_grad_value_": by_value, "get_total_norm": total_norm}
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            if hasattr(torch.nn.utils, name):  # the last is new in torch 2.6
                (cell,) = getattr(torch.nn.utils, name).__closure__
                stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
                cell.cell_contents = torch.compiler.disable(
                    wraps(replacement)(partial(replacement, cell.cell_contents))
                )
        yield


def call_before_next_training_pass(method: "WeakMethod[Callable[[], None]]") -> None:
    """Once, before any module's next forward pass with gradients."""

    @torch.compiler.disable
    def hook(module: Module, args: Any) -> None:
        if torch.is_grad_enabled() or method() is None:
            handle.remove()
            callback = method()
            if callback is not None:
                callback()

    handle = torch.nn.modules.module.register_module_forward_pre_hook(hook)


@contextmanager
def unseen_by_autograd(tensors: Iterable[Tensor]) -> Iterator[None]:
    """A graph that was built before the block can still be differentiated, although the block writes to these."""
    with ExitStack() as stack:
        for tensor in tensors:
            stack.enter_context(torch.autograd._unsafe_preserve_version_counter(tensor))
        yield


def version_of(tensor: Tensor) -> int:
    """It grows with every write in place, except one through ``.data``."""
    return tensor._version


def is_addressable(tensor: Tensor) -> bool:
    """False for a subclass that wraps its values, whose ``data_ptr()`` is 0 or means something else."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def mark_stepped(optimizer: Optimizer) -> None:
    """Keep schedulers from warning that they were stepped before the optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def unscale(optimizer: Optimizer) -> tuple[bool, bool]:
    """Do what a ``GradScaler`` has left to ``step``. Returns :func:`scaler_verdict`."""
    (overflowed, scaled), scale = scaler_verdict(optimizer), getattr(optimizer, "grad_scale", None)
    if scale is not None and not overflowed:
        for param in _params_of(optimizer):
            if param.grad is not None:
                param.grad.detach().div_(scale.to(param.device))
    return overflowed, scaled


def scaler_verdict(optimizer: Optimizer) -> tuple[bool, bool]:
    """Whether the ``GradScaler`` that is calling ``step`` saw an overflow, and whether one is calling it."""
    return bool(getattr(optimizer, "found_inf", False)), hasattr(optimizer, "found_inf")


def back_off(scaler: Any, scale_before: float) -> None:
    """Leave the scaler as its own overflow would have."""
    state = scaler.state_dict()
    scaler.load_state_dict({**state, "scale": scale_before * state["backoff_factor"], "_growth_tracker": 0})
