"""What the Triton kernels of an ordinary step cost on one rank, as far as that shows without a GPU.

- Bytes: the memory that each launch reads plus that which it writes, for each fp32 parameter. They are counted while
  Triton's interpreter runs the step. An address counts once a launch, as the cache would serve it the second time.
  Torch's operations count with their tensors' sizes. Fused AdamW moves 28 bytes: it reads four tensors and writes
  three. The step of a script's own optimizer is left out, and so is the work on samples, whose size is bounded.
- Registers and spilled bytes, of each thread: from the binary that the same launch compiles to for sm_90.

None of this is a time. A kernel may be bound by its arithmetic rather than by its bytes. The interpreter takes minutes
for a case with many workers.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
from models import with_gradients
from step_time import RMSPROP, SGD, Builder, around, demo
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

import lightning_demo
from lightning_demo.methods.demo.rules import TOPKS
from lightning_demo.ops import triton_support
from lightning_demo.optim import MTDAO
from lightning_demo.sync.engine import engine_of

ADAMW_BYTES = 28
ORDINARY_STEP = 4  # the one before it shares the second moments
ON_SAMPLES = {"sketch_gradients", "checksum"}  # functions
TORCH = "torch's operations"


class Case(NamedTuple):
    build: Builder
    side: int  # of a square matrix, in which each rank of each worker owns as many tiles


CASES = {"MT-DAO's local step": Case(lambda params: MTDAO(params, weight_decay=0.01, sync_every=10**6), 128)}
for topk in TOPKS:
    CASES |= {
        f"DeMo, topk={topk}, 2 workers": Case(demo(2, topk=topk), 128),
        f"DeMo, topk={topk}, 8 workers": Case(demo(8, topk=topk), 256),
        f"DeMo, topk={topk}, 64 workers": Case(demo(64, topk=topk), 512),
        f"DeMo, topk={topk}, 8 nodes of 8 ranks": Case(demo(8, ranks=8, topk=topk), 512),
    }
CASES |= {
    "DeMo on top of SGD, 2 workers": Case(around(SGD, 2), 128),
    "DeMo on top of RMSprop, 2 workers": Case(around(RMSPROP, 2), 128),
}


def launches_of(case: Case, observe: Callable[[], AbstractContextManager[list[Any]]]) -> list[Any]:
    """What ``observe`` notes in one step. The kernels' check on first use is skipped."""
    torch.manual_seed(0)
    with mock.patch.multiple(triton_support, suits=lambda *_: True, failure_of=lambda *_: None), observe() as launches:
        (weight,) = with_gradients([(case.side, case.side)])
        optimizer = case.build([weight])
        (group,), engine_of(optimizer).steps = optimizer.param_groups, ORDINARY_STEP - 1
        with mock.patch.dict(group, lr=0.0):  # which sets the state up, and spares the interpreter most of the work
            optimizer.step()
        launches.clear()
        optimizer.step()
    return launches


def is_counted() -> bool:
    """Whether the caller works for the package, on more than a sample."""
    stack = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
    ours, benchmarks = (f"{Path(file).parent}{os.sep}" for file in (lightning_demo.__file__, __file__))
    files = (code.co_filename for code in stack if code.co_filename != __file__)
    innermost = next((file for file in files if file.startswith((ours, benchmarks))), "")
    return innermost.startswith(ours) and not any(code.co_name in ON_SAMPLES for code in stack)


class TorchBytes(TorchDispatchMode):
    def __init__(self, launches: list[tuple[str, int]]) -> None:
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__
        if not (function.is_view or "empty" in name or name == "_unsafe_view") and is_counted():
            only_writes_first = re.search("copy_$|zero|fill_$|_like", name) and name != "masked_fill_"
            written = args[0] if result is None else result
            self._launches.append((TORCH, bytes_of(args[bool(only_writes_first) :]) + bytes_of(written)))
        return result


def bytes_of(tensors: Any) -> int:
    distinct = {each.data_ptr(): each for each in tree_leaves(tensors) if isinstance(each, Tensor)}
    return sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in distinct.values())


@contextmanager
def counting_bytes() -> Iterator[list[tuple[str, int]]]:
    """Each launch's kernel and bytes. It needs TRITON_INTERPRET=1 from the start of the process."""
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    launches, touched = [], defaultdict(list)
    run, load = InterpretedFunction.run, InterpreterBuilder.create_masked_load
    store = InterpreterBuilder.create_masked_store

    def note(direction: str, pointers: Any, mask: Any) -> None:
        width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        touched[direction, width].append(pointers.data[mask.data.astype(bool)])

    def noting_load(builder: Any, pointers: Any, mask: Any, *args: Any) -> Any:
        note("read", pointers, mask)
        return load(builder, pointers, mask, *args)

    def noting_store(builder: Any, pointers: Any, values: Any, mask: Any, *args: Any) -> Any:
        note("written", pointers, mask)
        return store(builder, pointers, values, mask, *args)

    def noting_run(kernel: Any, *args: Any, **options: Any) -> None:
        touched.clear()
        with _disable_current_modes():  # the interpreter copies its arguments
            run(kernel, *args, **options)
        nbytes = sum(width * len(np.unique(np.concatenate(addresses))) for (_, width), addresses in touched.items())
        if is_counted():
            launches.append((kernel.fn.__name__, nbytes))

    with (
        mock.patch.multiple(InterpreterBuilder, create_masked_load=noting_load, create_masked_store=noting_store),
        mock.patch.object(InterpretedFunction, "run", noting_run),
        TorchBytes(launches),
    ):
        yield launches


@contextmanager
def compiling() -> Iterator[list[Any]]:
    """In place of each launch, Triton compiles the kernel as it would for an H100."""
    launches, run = [], triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
        )
    )

    def compile_only(kernel: Any, *args: Any, warmup: bool, **options: Any) -> None:
        if is_counted():
            launches.append(run(kernel, *args, warmup=True, **options))

    # No kernel fills its outputs, and a stray NaN in them would make the step take another path.
    with mock.patch.object(triton.JITFunction, "run", compile_only), mock.patch.object(torch, "empty", torch.zeros):
        yield launches


def registers_and_spills(kernel: Any) -> tuple[int, int]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return int(registers), int(stack)


def table(name: str, counted: list[tuple[str, int]]) -> str:
    """A row for each binary."""
    by_binary: dict[Any, list[float]] = defaultdict(list)
    in_torch = sum(nbytes for each, nbytes in counted if each == TORCH) / CASES[name].side ** 2
    launches = [each for each in counted if each[0] != TORCH]
    for kernel, (kernel_name, nbytes) in zip(launches_of(CASES[name], compiling), launches, strict=True):
        assert kernel.name == kernel_name
        by_binary[kernel].append(nbytes / CASES[name].side ** 2)
    total = in_torch + sum(map(sum, by_binary.values()))
    lines = [f"{name}: {total:.1f} bytes a parameter, {total / ADAMW_BYTES:.2f} times AdamW's"]
    for kernel, nbytes in by_binary.items():
        registers, spilled = registers_and_spills(kernel)
        moved = f"{sum(nbytes):5.2f} bytes in {len(nbytes)} launch(es),"
        lines.append(f"  {kernel.name:<20} {moved} {registers:4} registers {spilled:4} bytes spilled")
    return "\n".join([*lines, f"  {TORCH:<20} {in_torch:5.2f} bytes"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="Run the cases whose name contains this.")
    parser.add_argument("--count", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    names = [name for name in CASES if args.only in name]
    if not names:
        parser.error(f"no case's name contains {args.only!r}; they are: {'; '.join(CASES)}")
    torch.set_num_threads(1)
    if args.count:
        print(json.dumps(launches_of(CASES[args.only], counting_bytes)))
        return
    print(f"Triton {triton.__version__}, sm_90")
    for name in names:
        # Triton reads its switch when it is imported, so the interpreter needs a process of its own.
        command = [sys.executable, __file__, "--count", f"--only={name}"]
        counted = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"}))
        print(table(name, counted), flush=True)


if __name__ == "__main__":
    main()
