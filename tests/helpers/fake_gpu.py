"""Counting what a step would ask of a GPU, on a machine that has none.

A tensor on ``GPU`` is a CPU tensor whose storage is marked, and which says that it is a CUDA tensor. Unlike torch's
``FakeTensor`` it has values, so the code takes the branches that it takes in a real run. Triton kernels are counted and
not run, so their outputs stay zero. The other ranks, in torch's fake process group, send whatever this one does.
"""

import sys
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lightning_demo
from lightning_demo.distributed.topology import Topology
from lightning_demo.ops import triton_support

GPU = torch.device("cuda", 99)  # no real one, so that nothing cached for it reaches another test
_CPU = torch.device("cpu")
_PACKAGE = f"{Path(lightning_demo.__file__).parent}/"

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FREE = {"_unsafe_view", "lift_fresh", "set_", "resize_"}  # beside the views
_READ_ON_HOST = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount", "allclose"}


@dataclass
class Counts:
    """Each counter goes by the package's line and the operation, so that a failure shows where they come from."""

    operations: Counter = field(default_factory=Counter)  # ours, on the device. Views and allocations launch nothing
    scripts_operations: Counter = field(default_factory=Counter)  # with none of our code on the stack
    collectives: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)  # of the host, for work that we have queued in the same block

    def totals(self):
        return self.operations.total(), self.collectives.total(), self.waits.total()


class FakeGPU:
    def __init__(self, topology):
        self.topology, self.counts, self.is_muted = topology, Counts(), False

    @contextmanager
    def counting(self):
        """Wrap one step. Waiting for an event of an earlier block is no wait, as the device has work queued since."""
        self.counts = Counts()
        yield self.counts
        self.counts = Counts()

    def count(self, kind, name, times=1):
        if self.is_muted:
            return
        frame = sys._getframe()
        while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
            frame = frame.f_back
        if frame:
            line = f"{frame.f_code.co_filename.removeprefix(_PACKAGE)}:{frame.f_lineno}"
            getattr(self.counts, kind)[f"{line} {name}"] += times
        elif kind == "operations":
            self.counts.scripts_operations[name] += times

    @contextmanager
    def muted(self):
        was_muted, self.is_muted = self.is_muted, True
        try:
            yield
        finally:
            self.is_muted = was_muted


@contextmanager
def fake_gpu(workers=2, ranks_per_worker=1):
    """This process as rank 0 of a job on GPUs. Set gradients by hand: autograd does not know the device."""
    triton = pytest.importorskip("triton", minversion="3.6", reason="needs Triton 3.6 or later")
    from torch.testing._internal.distributed.fake_pg import FakeStore

    with ExitStack() as stack:
        dist.init_process_group("fake", rank=0, world_size=workers * ranks_per_worker, store=FakeStore())
        stack.callback(dist.destroy_process_group)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Set timeout")  # the fake group has none
            gpu = FakeGPU(Topology.form(ranks_per_worker))

        def launch(kernel, *args, **options):
            gpu.count("operations", kernel.__name__)

        stack.enter_context(mock.patch.object(triton.JITFunction, "run", launch))
        stack.enter_context(mock.patch.object(triton_support, "failure_of", return_value=None))
        stack.enter_context(mock.patch.multiple(torch.cuda, **_cuda_module(gpu)))
        stack.enter_context(mock.patch.object(Tensor, "record_stream"))
        stack.enter_context(_Devices(gpu))
        stack.enter_context(_Operations(gpu))
        yield gpu


def transformer_parameters(blocks, dtype=torch.float32, width=64):
    """Twelve tensors a block, and four more. The embedding's tiles are ragged."""
    block = [(3 * width, width), (3 * width,), (width, width), (width,), (2 * width, width), (2 * width,)]
    block += [(width, 2 * width), *[(width,)] * 5]
    shapes = [(250, width), (width, width), *block * blocks, (width,), (width,)]
    return [torch.nn.Parameter(torch.randn(shape, dtype=dtype, device=GPU)) for shape in shapes]


def set_gradients(params):
    for param in params:
        param.grad = torch.randn_like(param)


def _cuda_module(gpu):
    class Event:
        def __init__(self, enable_timing=False):
            self._block = None

        def record(self, stream=None):
            self._block = gpu.counts

        def query(self):
            return self._block is not gpu.counts

        def synchronize(self):
            if not self.query():
                gpu.count("waits", "Event.synchronize")

        def wait(self, stream=None):
            pass

        def elapsed_time(self, end):
            return 0.0

    class Stream:
        def __init__(self, device=None):
            pass

        def record_event(self, event=None):
            event = event or torch.cuda.Event()
            event.record()
            return event

        def synchronize(self):
            torch.cuda.synchronize()

        wait_stream = wait_event = __init__

    return {
        "Event": Event,
        "Stream": Stream,
        "current_stream": Stream,
        "stream": nullcontext,
        "device": nullcontext,
        "synchronize": lambda device=None: gpu.count("waits", "synchronize"),
        "get_device_capability": lambda device=None: (9, 0),
        "get_rng_state": lambda device=None: None,
        "set_rng_state": lambda state, device=None: None,
    }


def _is_on_gpu(value):
    with torch._C.DisableTorchFunction():
        return isinstance(value, Tensor) and not value.is_sparse and hasattr(value.untyped_storage(), "is_on_gpu")


def _place(tensor, on_gpu):
    with torch._C.DisableTorchFunction():
        if on_gpu:
            tensor.untyped_storage().is_on_gpu = True
        else:
            vars(tensor.untyped_storage()).pop("is_on_gpu", None)
    return tensor


class _Devices(TorchFunctionMode):
    """Says where a tensor is, and moves it."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "__get__":
            name = getattr(function.__self__, "__name__", None)
            if name in ("device", "is_cuda", "is_cpu") and _is_on_gpu(args[0]):
                return {"device": GPU, "is_cuda": True, "is_cpu": False}[name]
        elif name in ("to", "cpu"):
            return self._to(*args, **kwargs, **({"device": _CPU} if name == "cpu" else {}))
        elif name == "pin_memory":
            return args[0]
        elif name in ("tolist", "numpy") and _is_on_gpu(args[0]):
            self._gpu.count("waits", name)
        elif kwargs.get("device") is not None:
            on_gpu = torch.device(kwargs["device"]).type == "cuda"
            with self._gpu.muted():
                result = function(*args, **{**kwargs, "device": _CPU})
            if on_gpu and name not in _ALLOCATIONS:
                self._gpu.count("operations", name)
            if on_gpu and name in ("tensor", "as_tensor"):
                self._gpu.count("waits", name)
            return _place(result, on_gpu)
        return function(*args, **kwargs)

    def _to(self, tensor, *args, device=None, dtype=None, non_blocking=False, **options):
        for each in args:
            if isinstance(each, Tensor):
                device, dtype = GPU if _is_on_gpu(each) else _CPU, each.dtype
            elif isinstance(each, torch.dtype):
                dtype = each
            else:
                device = each
        on_gpu = _is_on_gpu(tensor) if device is None else torch.device(device).type == "cuda"
        if on_gpu == _is_on_gpu(tensor):
            return tensor.to(dtype or tensor.dtype, **options)
        self._gpu.count("operations", "to")
        if not non_blocking:  # in either direction, torch then waits for the stream
            self._gpu.count("waits", "to")
        with self._gpu.muted():
            return _place(tensor.to(dtype or tensor.dtype, **{**options, "copy": True}), on_gpu)


class _Operations(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        result = function(*args, **kwargs)
        if function.is_view or name in _FREE:
            return result
        if function.namespace == "c10d":
            self._gpu.count("collectives", name)
            _answer(name, args)
            return result
        if name in _ALLOCATIONS:
            result.zero_()
        if not any(map(_is_on_gpu, tree_leaves((args, kwargs)))):
            return result
        if not function._schema.is_mutable:
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                _place(tensor, on_gpu=True)
        if name not in _ALLOCATIONS:
            self._gpu.count("operations", name, _launches(name, args))
        if _waits(name, args, kwargs):
            self._gpu.count("waits", name)
        return result


def _waits(name, args, kwargs):
    if name == "copy_":
        return _is_on_gpu(args[0]) != _is_on_gpu(args[1]) and args[1].ndim > 0 and not any(args[2:])
    if name in ("index", "index_put_"):
        return any(each is not None and each.dtype == torch.bool for each in args[1])
    return name in _READ_ON_HOST or (name == "repeat_interleave" and kwargs.get("output_size") is None)


def _launches(name, args):
    """On CUDA, an operation on lists is a loop unless the tensors are dense, and alike in dtype and strides."""
    if not (name.startswith("_foreach") or name in ("cat", "stack")):
        return 1
    lists = [each for each in args if isinstance(each, list | tuple) and each and torch.is_tensor(each[0])]
    dtypes = [{tensor.dtype for tensor in each} for each in lists]
    is_fast = all(len(each) == 1 for each in (dtypes if name == "_foreach_copy_" else [set().union(*dtypes)]))
    if name.startswith("_foreach"):
        is_fast &= all(len(set(map(_layout, each))) == 1 and _is_dense(each[0]) for each in zip(*lists, strict=True))
        is_fast &= all(each.dtype in dtypes[0] for each in args if _is_on_gpu(each))
    return 1 if is_fast else len(lists[0])


def _layout(tensor):
    return tensor.shape, tuple(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def _is_dense(tensor):
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def _answer(name, args):
    """Fill in a collective's result, for ranks that all send what this one does."""
    if name == "allgather_":
        for output in args[0][0]:
            output.copy_(args[1][0])
    elif name == "_allgather_base_":
        args[0].view(-1, args[1].numel()).copy_(args[1].flatten())
    elif name == "allreduce_":
        args[0][0].mul_(dist.ProcessGroup.unbox(args[1]).size())
    elif name == "alltoall_base_":
        own = args[1][: args[4][0]]
        for output in args[0].split(args[3]):
            output.zero_()[: len(own)] = own[: len(output)]
