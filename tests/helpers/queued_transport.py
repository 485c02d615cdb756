"""Collectives that return before they finish, as NCCL's do, on gloo and the CPU.

A thread stands for the GPU's stream. Every collective is queued on it, and so is every operation on a tensor that
queued work still reads or writes. The caller goes on at once, and waits only where it would wait for a GPU: when it
reads values, at a barrier, and at an event. Other threads see the memory as it is, like other streams.

Unlike on a GPU, an operation that has nothing to do with queued work runs at once.
"""

import threading
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from functools import wraps
from queue import SimpleQueue
from unittest import mock

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch._subclasses import FakeTensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_demo.distributed.all_to_all import OnSideStream
from lightning_demo.distributed.communicator import Communicator
from lightning_demo.torch_patches import is_dtensor

_ALLOCATIONS = {"empty_like", "new_empty", "new_empty_strided", "new_zeros", "zeros_like", "ones_like"}
_READS_ON_THE_HOST = "cpu", "numpy", "tolist", "data_ptr", "__reduce_ex__"  # which the dispatcher does not see
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


def _alias(tensor):
    """What a kernel is given: the memory, whatever later becomes of the tensor."""
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _zeros(tensor):
    return torch.empty_like(tensor).zero_()


class Stream(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.collectives_begun = 0  # on the default group. gloo would count them only as they run
        self._host, self._queue, self._last_use, self._error = threading.current_thread(), SimpleQueue(), {}, None
        threading.Thread(target=self._serve, daemon=True).start()

    def enqueue(self, work=lambda: None, tensors=()):
        done = Future()
        self._last_use.update((_memory(each), done) for each in tensors if each.numel())
        self._queue.put((work, done))
        return done

    def synchronize(self):
        self.enqueue().result()

    def close(self):
        self._queue.put(None)

    def wait_for(self, tensor):
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if threading.current_thread() is self._host and is_plain and _memory(tensor) in self._last_use:
            self._last_use[_memory(tensor)].result()

    def _serve(self):
        for work, done in iter(self._queue.get, None):
            try:
                self._error or work()
            except Exception as error:
                self._error = error
            done.set_exception(self._error) if self._error else done.set_result(None)
            del work

    def _is_in_use(self, tensor):
        return _memory(tensor) in self._last_use and not self._last_use[_memory(tensor)].done()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func._opname
        tensors = _tensors((args, kwargs))
        if FakeTensor in types:  # a DTensor works out shapes
            return func(*args, **kwargs)
        if any(map(is_dtensor, tensors)) or AsyncCollectiveTensor in types:
            return NotImplemented  # a DTensor comes back with its shard
        if func.namespace == "c10d":
            return self._collective(func, args, kwargs)
        touches_no_values = func.is_view or torch.Tag.inplace_view in func.tags or name in _ALLOCATIONS
        if func.namespace != "_c10d_functional" and (touches_no_values or not any(map(self._is_in_use, tensors))):
            return func(*args, **kwargs)
        if func.namespace not in ("aten", "fsdp") or _READS_VALUES.intersection(func.tags):
            self.synchronize()
            return func(*args, **kwargs)
        return self._operation(func, args, kwargs)

    def _collective(self, func, args, kwargs):
        group = dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject)))
        self.collectives_begun += group is dist.group.WORLD
        del group
        own_args, own_kwargs = tree_map_only(torch.Tensor, _alias, (args, kwargs))
        self.enqueue(lambda: dist.Work.unbox(tree_leaves(func(*own_args, **own_kwargs))[-1]).wait(), _tensors(args))
        if func._opname == "barrier":
            self.synchronize()
        result = torch.futures.Future()
        result.set_result(_tensors(args[0]))
        work = _create_work_from_future(result).boxed()
        return (args[0], work) if len(func._schema.returns) == 2 else work

    def _operation(self, func, args, kwargs):
        """A trial on zeros makes the results, which the queued call fills."""
        trial_args, trial_kwargs = trial = tree_map_only(torch.Tensor, _zeros, (args, kwargs))
        given = dict(zip(map(id, _tensors(trial)), _tensors((args, kwargs)), strict=True))
        results = func(*trial_args, **trial_kwargs)
        new = {place: _alias(each) for place, each in enumerate(_tensors(results)) if id(each) not in given}
        own_args, own_kwargs = tree_map_only(torch.Tensor, _alias, (args, kwargs))

        def run():
            values = _tensors(func(*own_args, **own_kwargs))
            for place, each in new.items():
                each.copy_(values[place])

        self.enqueue(run, [*given.values(), *new.values()])
        return tree_map_only(torch.Tensor, lambda each: given.get(id(each), each), results)


@contextmanager
def queued_collectives():
    """For the calling thread. Yields the stream."""
    stream, resize = Stream(), torch.UntypedStorage.resize_

    class Event:
        _done = ()

        def record(self, _=None):
            self._done = [stream.enqueue()]

        def query(self):
            return not wait(self._done, 0).not_done

        def synchronize(self):
            wait(self._done)

        def wait(self, _=None):
            pass  # there is one queue, so its order is kept anyway

    def after_waiting(read):
        @wraps(read)
        def wait_and_read(tensor, *args, **kwargs):
            stream.wait_for(tensor)
            return read(tensor, *args, **kwargs)

        return wait_and_read

    def count_collectives(_):
        return stream.collectives_begun

    def start_exchanges(communicator, exchanges, device, after_loss=None):
        return OnSideStream(exchanges, communicator.group or dist.group.WORLD, device).result

    reads = {name: after_waiting(getattr(torch.Tensor, name)) for name in _READS_ON_THE_HOST}
    with ExitStack() as stack:
        for patch in (
            mock.patch.multiple(torch.Tensor, **reads),
            mock.patch.object(torch.cpu, "Event", Event),
            # FSDP2 frees weights that queued work still needs. A GPU's allocator would keep the stream's order.
            mock.patch.object(torch.UntypedStorage, "resize_", lambda self, size: resize(self, size) if size else self),
            mock.patch.object(dist.ProcessGroup, "_get_sequence_number_for_group", count_collectives),
            mock.patch.object(Communicator, "start_exchanges", start_exchanges),
            stream,
        ):
            stack.enter_context(patch)
        stack.callback(stream.close)
        yield stream
        stream.synchronize()
