"""The Triton kernels with no GPU: run by the interpreter, and compiled. ``test_cuda.py`` runs the cases on a GPU."""

import re
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import mtdao_runs
import pytest
import torch
from marks import slow
from mtdao_runs import VARIANTS
from ranks import Ranks, identical, rank
from toys import noise, take_steps

from lightning_demo.compression.compressor import TileCompressor
from lightning_demo.compression.inputs import Received
from lightning_demo.distributed.communicator import Communicator
from lightning_demo.job.takeover import take_over
from lightning_demo.methods.demo import dispatch
from lightning_demo.methods.demo.rules import DeMoRule
from lightning_demo.methods.mtdao import local
from lightning_demo.ops import triton_support
from lightning_demo.ops.sketch import sketch, sketch_in_kernel, sketch_in_torch
from lightning_demo.optim import MTDAO
from lightning_demo.options import DeMoOptions
from lightning_demo.sync import wires
from lightning_demo.sync.engine import engine_of
from lightning_demo.sync.params import ParamSet

triton = pytest.importorskip("triton", minversion="3.6", reason="needs Triton 3.6 or later")

from kernel_cases import CASES, TROUBLES, choose, in_trouble, inputs_for, layout_of, run_case, train_locally  # noqa: E402

from lightning_demo.compression.kernels import check  # noqa: E402
from lightning_demo.compression.kernels.compressor import FusedCompressor  # noqa: E402
from lightning_demo.methods.demo.kernels.check import results_of  # noqa: E402
from lightning_demo.methods.demo.kernels.launch import FusedOps  # noqa: E402
from lightning_demo.methods.mtdao.kernels.launch import (  # noqa: E402
    checksums_in_kernels,
    copy_where_in_kernels,
    norm_in_kernels,
    step_in_kernels,
)


@pytest.fixture(scope="module")
def interpreters():
    """Two ranks of their own, as Triton reads its switch when it is imported."""
    ranks = Ranks(2, TRITON_INTERPRET="1")
    yield ranks.run
    ranks.stop()


@pytest.fixture(scope="module")
def interpreter():
    alone = Ranks(1, TRITON_INTERPRET="1")
    yield alone.run
    alone.stop()


@pytest.mark.parametrize("name", CASES)
def test_matches_the_torch_path(interpreter, name):
    interpreter(run_case, name, "cpu")


BASES = "adam", "adopt", "sgdm"


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in VARIANTS if name.startswith(BASES)])
def test_local_steps_match_the_equations(interpreters, name):
    mtdao_runs.assert_matches_reference(interpreters(train_locally, VARIANTS[name], "cpu"), VARIANTS[name])


def train_briefly(fused, **options):
    torch.manual_seed(rank())
    weight = torch.randn(8, 8, requires_grad=True)
    optimizer = torch.optim.AdamW([weight], lr=0.1, eps=0.3)  # a large eps breaks the ties in Adam's first step
    take_over(optimizer, DeMoOptions(chunk=8, topk=7, fused=fused, **options))
    Communicator().broadcast([weight])
    for _ in range(3):
        weight.grad = torch.randn(8, 8)
        optimizer.step()
    return weight.detach(), check.check_tile.cache_info().currsize


def test_the_optimizer_checks_the_kernels_and_trains_with_them(interpreters):
    (expected, checked_before), _ = interpreters(train_briefly, False)
    (first, checked), (second, _) = interpreters(train_briefly, True)
    assert checked == checked_before + 1
    assert torch.equal(first, second)
    torch.testing.assert_close(first, expected)


def test_an_owner_sums_and_compresses_with_the_kernels(interpreters):
    (expected, checked_before), _ = interpreters(train_briefly, False, exchange="two_hops", value_bits=32)
    (first, checked), (second, _) = interpreters(train_briefly, True, exchange="two_hops", value_bits=32)
    assert checked == checked_before + 2
    assert torch.equal(first, second)
    torch.testing.assert_close(first, expected)


def train_with_own_steps(fused, build, dtype, **options):
    """Rank 1's last gradient is not finite. Returns the weights at which each gradient was taken, and the state."""
    weight = torch.nn.Parameter(noise(8, 6, seed=0).to(dtype))
    optimizer, history = build([weight]), []
    take_over(optimizer, DeMoOptions(chunk=8, topk=9, fused=fused, update="own", **options))
    for step in range(4):
        engine_of(optimizer).restore_local()
        history.append(weight.detach().clone())
        weight.grad = (1 + rank()) * noise(8, 6, seed=10 * step + rank() + 1).to(dtype)
        if (step, rank()) == (3, 1):
            weight.grad[0, 0] = torch.nan
        optimizer.step()
    engine_of(optimizer).finish()
    assert isinstance(dispatch.choose_ops([weight], fused), FusedOps) == fused
    assert all(each.isfinite().all() for each in optimizer.state[weight].values())
    entry = optimizer.state_dict()["demo"]["workers"][rank()][0]
    return [*history, weight.detach()], entry["step"], entry["tiles"]


@pytest.mark.parametrize(
    ("build", "dtype", "options"),
    [
        (partial(torch.optim.RMSprop, lr=0.01, eps=0.1), torch.bfloat16, {}),
        (partial(torch.optim.AdamW, lr=0.1, eps=0.3, weight_decay=0.5), torch.float32, {"overlap": True}),
    ],
    ids=["RMSprop", "AdamW"],
)
def test_an_optimizers_own_steps_are_the_same_with_the_kernels(interpreters, build, dtype, options):
    expected, actual = (interpreters(train_with_own_steps, fused, build, dtype, **options) for fused in (False, True))
    torch.testing.assert_close(actual, expected)
    assert [steps for _, steps, _ in actual] == [4, 3]
    assert torch.equal(actual[0][0][-1], actual[1][0][-1])


def choose_ops_with_a_wrong_kernel():
    wrong = mock.patch("lightning_demo.methods.demo.kernels.launch.MOST_LOWER_SPREAD", 1)
    anew = mock.patch.object(triton_support, "kernels_work", triton_support.kernels_work.__wrapped__)
    with wrong, anew, pytest.warns(UserWarning, match="the shared moment differs from the torch path"):
        assert not isinstance(dispatch.choose_ops([torch.zeros(3)], fused=True), FusedOps)
    wrong = mock.patch("lightning_demo.ops.sketch.sketch_in_kernel", return_value=torch.zeros(7))
    arguments = [torch.ones(20)], 7, 0, torch.device("cpu")
    with wrong, anew, pytest.warns(UserWarning, match="the sketch differs from the torch path"):
        assert torch.equal(sketch(*arguments), sketch_in_torch(*arguments))


def test_a_wrong_kernel_on_whole_parameters_is_not_used(interpreter):
    interpreter(choose_ops_with_a_wrong_kernel)


@pytest.mark.parametrize(("trouble", "reason"), TROUBLES)
def test_all_ranks_fall_back_with_a_warning(interpreters, trouble, reason):
    for name, (message,) in interpreters(choose, trouble):
        assert name == "TileCompressor"
        assert "failed on rank 1" in message
        assert reason in message


def average_through_the_compressed_wire(fused):
    weight = torch.zeros(64, 64, requires_grad=True)
    counting = mock.patch.object(FusedCompressor, "compress", autospec=True, side_effect=FusedCompressor.compress)
    choice = nullcontext() if fused else mock.patch.object(wires, "choose_compressor", return_value=TileCompressor)
    with counting as calls, choice:
        take_steps(MTDAO([weight], lr=0.1, wire="compressed", topk=8, sync_every=3), 3)
    return weight.detach(), calls.call_count


def test_mtdaos_compressed_wire_uses_the_kernels(interpreters):
    (expected, none), _ = interpreters(average_through_the_compressed_wire, False)
    (first, some), (second, _) = interpreters(average_through_the_compressed_wire, True)
    assert none == 0 < some
    assert torch.equal(first, second)
    torch.testing.assert_close(first, expected)


def train_locally_with_trouble_on_rank_1(trouble):
    with in_trouble(trouble if rank() else None) as messages:
        history = mtdao_runs.train(vars(VARIANTS["adam"]))
    return history, messages


@pytest.mark.parametrize(("trouble", "reason"), [TROUBLES[0], TROUBLES[-1]])
def test_a_rank_of_mtdao_falls_back_alone_and_the_workers_still_agree(interpreters, trouble, reason):
    histories, (calm, troubled) = zip(*interpreters(train_locally_with_trouble_on_rank_1, trouble), strict=True)
    assert not calm
    assert reason in troubled[0]
    mtdao_runs.assert_matches_reference(histories, VARIANTS["adam"])
    assert identical(*(history[VARIANTS["adam"].weights_every - 1] for history in histories))


def choose_for_what_is_not_covered():
    options = [{"fused": False}, {"transform": "random"}, {"chunk": 65}, {"chunk": 64, "topk": 1025}]
    return [choose("float64"), *(choose(**some) for some in options)]


def test_what_is_not_covered_takes_the_torch_path_quietly(interpreters):
    assert interpreters(choose_for_what_is_not_covered) == [[("TileCompressor", [])] * 5] * 2


@contextmanager
def compiling(capability):
    """In place of a launch, compile the kernel for its arguments. Yields the results by name."""
    target, compiled = triton.backends.compiler.GPUTarget("cuda", capability, 32), {}

    def run(kernel, *args, grid, warmup, **options):
        signature, constants, aligned = {}, {}, {}
        for param, value in zip(kernel.params, args, strict=True):
            if param.is_constexpr or value is None:
                signature[param.name], constants[param.name] = "constexpr", value
            else:
                signature[param.name] = param.annotation_type or triton.runtime.jit.mangle_type(value)
                if torch.is_tensor(value) and not param.do_not_specialize:
                    aligned[param.num,] = [["tt.divisibility", 16]]
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        compiled[kernel.__name__] = triton.compile(source, target, options)

    with mock.patch.object(triton.JITFunction, "run", run):
        yield compiled


@pytest.mark.parametrize(
    ("capability", "tensor_cores", "options"),
    [
        (90, "wgmma.mma_async", {}),
        slow((90, "wgmma.mma_async", {"topk": 1024})),
        slow((90, "wgmma.mma_async", {"update": "local_muon"})),
        slow((90, "wgmma.mma_async", {"transform": "dct"})),
        slow((80, "mma.sync", {"transform": "dct"})),
    ],
    ids=str,
)
def test_compiles(capability, tensor_cores, options):
    multiplying = {"update_kernel", "compress_kernel"} if options.keys() - {"topk"} else {"update_kernel"}
    rule, weight = DeMoRule(DeMoOptions(**options)), torch.zeros(64, 64)
    layout = layout_of([weight], rule)
    inputs = inputs_for(layout, [weight])
    compressor, body = FusedCompressor(layout), torch.zeros(layout.body_bytes, dtype=torch.uint8)
    alone = MTDAO([weight], clip=1.0)
    items = [local.LocalInput(param, {"step": 0}, weight) for param in ParamSet(alone.param_groups).all]
    with compiling(capability) as compiled:
        compressor.compress(body, layout.new_buffers(), inputs, compressor.all_finite(inputs), step=0)
        compressor.update_and_sign(body.unsqueeze(0), torch.ones(1, 2), step=0)
        compressor.take_in(inputs, torch.tensor(True))
        compressor.signatures()
        compressor.drop_overwritten(layout.new_buffers(), [torch.ones(1)], [torch.tensor([True])])
        step_in_kernels(engine_of(alone).rule, items, torch.ones(()), torch.tensor(True))
        norm_in_kernels([weight], weight.device)
    assert len(compiled) == 9
    for name, kernel in compiled.items():
        assert kernel.asm["cubin"]
        assert "atom." not in kernel.asm["ptx"]
        assert (tensor_cores in kernel.asm["ptx"]) == (name in multiplying)
        assert re.search(r"ld\.global[.\w:]*\.v4", kernel.asm["ptx"]) or name == "encode_kernel"


def test_the_other_kernels_compile():
    weights = [torch.zeros(8, 8), torch.zeros(8, 8, dtype=torch.bfloat16)]
    compressor = FusedCompressor(layout_of([torch.zeros(64, 64)], DeMoRule(DeMoOptions())))
    with compiling(90) as compiled:
        compressor.find_writes([torch.zeros(1, 64)], [torch.zeros(1, 64)], [torch.tensor([0])], step=1, since=0)
        compressor.changes(torch.zeros(compressor.layout.body_bytes, dtype=torch.uint8), 0.5)
        list(results_of(FusedOps(weights)))
        sketch_in_kernel(weights, 1021, 0, weights[0].device)
    assert len(compiled) == 11
    assert not any("atom." in kernel.asm["ptx"] for kernel in compiled.values())
    assert re.search(r"ld\.global[.\w:]*\.v4", compiled["undo_kernel"].asm["ptx"])


@pytest.mark.parametrize("topk", [64, slow(1024)])
def test_an_owners_kernels_compile(topk):
    layout = layout_of([torch.zeros(64, 64)], DeMoRule(DeMoOptions(topk=topk)))
    bodies = torch.zeros(3, layout.body_bytes, dtype=torch.uint8)
    arguments = bodies, layout.new_buffers(), Received(bodies, 0.5, 3.0, [torch.tensor([True])])
    with compiling(90) as compiled:
        FusedCompressor(layout).relay(*arguments)
        FusedCompressor(layout).settle(*arguments)
    for name in ("relay_kernel", "settle_kernel"):
        assert "atom." not in compiled[name].asm["ptx"]
        assert re.search(r"ld\.global[.\w:]*\.v4", compiled[name].asm["ptx"])


def test_the_kernels_that_hide_the_agreed_weights_compile():
    weight = torch.zeros(8, dtype=torch.bfloat16)
    with compiling(90) as compiled:
        checksums_in_kernels([weight], weight.device)
        copy_where_in_kernels(torch.tensor([True]), {0: (weight, weight.clone())})
    assert len(compiled) == 2
    assert all(re.search(r"ld\.global[.\w:]*\.v4", kernel.asm["ptx"]) for kernel in compiled.values())
