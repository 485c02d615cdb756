"""What the Triton kernels of an ordinary step cost on one rank, as far as that shows without a GPU.

- Bytes: the memory that each launch reads plus that which it writes, for each fp32 parameter. They are counted while
  Triton's interpreter runs the step. An address counts once a launch, as the cache would serve it the second time.
  Fused AdamW moves 28 bytes: it reads four tensors and writes three. Torch's operations on the packets are left out.
- Registers and spilled bytes, of each thread: from the binary that the same launch compiles to for sm_90.

None of this is a time. A kernel may be bound by its arithmetic rather than by its bytes.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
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
from step_time import Builder, Echo
from torch import Tensor
from triton.backends.compiler import GPUTarget

from lightning_demo.distributed.communicator import Communicator, Pending
from lightning_demo.distributed.topology import Topology
from lightning_demo.ops import triton_support
from lightning_demo.optim import MTDAO, DeMo
from lightning_demo.sync.engine import engine_of

ADAMW_BYTES = 28
STEPS_BEFORE = 1  # the first step sets the state up


class Case(NamedTuple):
    build: Builder
    side: int  # of a square matrix, in which each rank of each worker owns as many tiles


class Node(Echo):
    def start_sum_(self, tensor: Tensor) -> Pending:
        return lambda: tensor.mul_(self.size)


def demo(workers: int, ranks: int = 1) -> Builder:
    def build(params: list[Tensor]) -> DeMo:
        optimizer = DeMo(params, weight_decay=0.01, topk=64)  # where the default starts
        node = Node(ranks) if ranks > 1 else Communicator.alone()
        engine_of(optimizer).connect(Topology(Echo(workers * ranks), node, Echo(workers)))
        return optimizer

    return build


CASES = {
    "MT-DAO's local step": Case(lambda params: MTDAO(params, weight_decay=0.01, sync_every=10**6), 128),
    "DeMo, 2 workers": Case(demo(2), 128),
    "DeMo, 8 workers": Case(demo(8), 256),
    "DeMo, 64 workers": Case(demo(64), 512),
    "DeMo, 8 workers of 8 ranks": Case(demo(8, ranks=8), 512),
}


def launches_of(case: Case, observe: Callable[[], AbstractContextManager[list[Any]]]) -> list[Any]:
    """What ``observe`` notes in one step. The kernels' check on first use is skipped."""
    torch.manual_seed(0)
    with mock.patch.multiple(triton_support, suits=lambda *_: True, failure_of=lambda *_: None), observe() as launches:
        (weight,) = with_gradients([(case.side, case.side)])
        optimizer = case.build([weight])
        for _ in range(STEPS_BEFORE + 1):
            launches.clear()
            weight.grad.normal_()
            optimizer.step()
    return launches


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
        run(kernel, *args, **options)
        nbytes = sum(width * len(np.unique(np.concatenate(addresses))) for (_, width), addresses in touched.items())
        launches.append((kernel.fn.__name__, nbytes))

    with (
        mock.patch.multiple(InterpreterBuilder, create_masked_load=noting_load, create_masked_store=noting_store),
        mock.patch.object(InterpretedFunction, "run", noting_run),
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
    """A row for each binary. An owner's sum is compressed by another form of the kernel than a gradient."""
    by_binary: dict[Any, list[float]] = defaultdict(list)
    for kernel, (kernel_name, nbytes) in zip(launches_of(CASES[name], compiling), counted, strict=True):
        assert kernel.name == kernel_name
        by_binary[kernel].append(nbytes / CASES[name].side ** 2)
    total = sum(map(sum, by_binary.values()))
    lines = [f"{name}: {total:.1f} bytes a parameter, {total / ADAMW_BYTES:.2f} times AdamW's"]
    for kernel, nbytes in by_binary.items():
        registers, spilled = registers_and_spills(kernel)
        moved = f"{sum(nbytes):5.2f} bytes in {len(nbytes)} launch(es),"
        lines.append(f"  {kernel.name:<20} {moved} {registers:4} registers {spilled:4} bytes spilled")
    return "\n".join(lines)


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
        print(json.dumps([launches_of(CASES[name], counting_bytes) for name in names]))
        return
    # Triton reads its switch when it is imported, so the interpreter needs a process of its own.
    command = [sys.executable, __file__, "--count", f"--only={args.only}"]
    counts = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"}))
    print(f"Triton {triton.__version__}, sm_90")
    for name, counted in zip(names, counts, strict=True):
        print(table(name, counted), flush=True)


if __name__ == "__main__":
    main()
