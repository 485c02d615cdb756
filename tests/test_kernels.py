"""The Triton kernels with no GPU: run by the interpreter, and compiled. ``test_cuda.py`` runs the cases on a GPU."""

import os
import sys
import warnings
from unittest import mock

import pytest
import torch
from ranks import Ranks, identical, rank, snapshot

from lightning_demo.comm.link import Link
from lightning_demo.optim import DeMo
from lightning_demo.optim.demo.compress import Recipe
from lightning_demo.optim.demo.fused import choose_stages
from lightning_demo.optim.demo.rules import Conditioning, Rule
from lightning_demo.optim.demo.stages import Stages
from lightning_demo.optim.demo.state import Buffers, buffer_names
from lightning_demo.options import DeMoOptions

triton = pytest.importorskip("triton", minversion="3.6", reason="needs Triton 3.6 or later")

from lightning_demo.kernels import check  # noqa: E402
from lightning_demo.kernels.stages import FusedStages  # noqa: E402

PLAIN = Conditioning(maximize=False, l2=0.0, beta2=0.9, eps=1e-8)


@pytest.fixture(scope="module")
def interpreters():
    """Two ranks. Triton reads its switch as it is imported, so they are not shared with other modules."""
    ranks = Ranks(2)

    def run(function, *args):
        with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
            return ranks.run(function, *args)

    yield run
    ranks.stop()


def new_buffers(layout, rule):
    return Buffers(layout, rule, {slot.param: {} for slot in layout.slots})


def state_of(buffers, layout, rule):
    return [buffers.of(bucket, name) for bucket in layout.buckets for name in buffer_names(rule)]


def compare(params, gradients, rule, conditioning=PLAIN):
    """Send each list of gradients as a packet, and apply them all from rows of a wider tensor."""
    layout = check.layout_of(params, rule)
    buffers = new_buffers(layout, rule)
    packets = torch.zeros(len(gradients), 3 + layout.body_bytes, dtype=torch.uint8, device=layout.device)
    for number, some in enumerate(gradients):
        recipes = [None if gradient is None else Recipe(gradient, conditioning, number + 1) for gradient in some]
        packets[number, 3:] = check.compare_compress(layout, rule, buffers, recipes)
    before = snapshot(params)
    rates = torch.tensor([[0.25 + 0.125 * index, 0.125] for index in range(len(params))], device=layout.device)
    check.compare_update(layout, rule, packets[:, 3:], rates)
    assert not any(map(torch.equal, before, snapshot(params)))


def shapes_case(shapes, packets=2, **options):
    def case(device):
        params, *gradients = ([torch.randn(shape, device=device) for shape in shapes] for _ in range(1 + packets))
        compare(params, gradients, Rule(DeMoOptions.from_keywords(options)))

    return case


def dtypes_and_strides(device):
    def variants():
        matrix, kernel = torch.randn(4, 8, 16, device=device), torch.randn(8, 4, 2, 2, device=device)
        unaligned = torch.randn(129, device=device).half()[1:].view(8, 16)
        channels_last = kernel.contiguous(memory_format=torch.channels_last).bfloat16()
        some_columns = torch.randn(8, 20, device=device)[:, :16]
        return [
            matrix[0].bfloat16(),
            matrix[1].half(),
            matrix[2].T.contiguous().T,
            unaligned,
            channels_last,
            some_columns,
        ]

    params, gradients = variants(), variants()
    gradients[0], gradients[1] = gradients[5].double(), gradients[0][:1].expand(8, 16)
    rule = Rule(DeMoOptions(chunk=16, topk=16), "adam", coupled_decay=True)
    compare(params, [gradients], rule, Conditioning(maximize=True, l2=0.5, beta2=0.9, eps=0.1))


def extreme_gradients(device):
    """Zeros, ties, a coefficient that takes every pulse, and sizes far outside fp16's range."""
    rule = Rule(DeMoOptions(chunk=8, topk=7, update="identity"))
    noise = torch.randn(8, 8, device=device)
    for gradient in (torch.ones_like(noise), 1e-15 * noise, 1e15 * noise):
        compare([torch.zeros_like(noise)], [[gradient]], rule)
    few = torch.zeros(5, 7, device=device)
    few[4, 5] = 2.0
    for value_bits in (1, 32):
        rule = Rule(DeMoOptions(chunk=8, topk=16, transform="identity", update="sign", value_bits=value_bits))
        gradients = [few, torch.zeros_like(few), torch.randn_like(few).sign()]
        compare([torch.randn_like(few) for _ in gradients], [gradients], rule)


def same_bytes_as_the_torch_path(device):
    gradient = torch.randn(64, 64, device=device) ** 5  # so that positions repeat
    for value_bits in (1, 32):
        rule = Rule(DeMoOptions(transform="identity", update="sign", value_bits=value_bits))
        layout, recipes = check.layout_of([torch.zeros_like(gradient)], rule), [Recipe(gradient, PLAIN, 1)]
        bodies = torch.zeros(2, layout.body_bytes, dtype=torch.uint8, device=device)
        for stages, body in zip((Stages(layout, rule), FusedStages(layout, rule)), bodies, strict=True):
            stages.compress(body, new_buffers(layout, rule), recipes, stages.all_finite(recipes), step=0)
        assert bodies.any()
        assert torch.equal(*bodies)


def resting(device):
    rule = Rule(DeMoOptions(chunk=8, topk=7))
    params = [torch.randn(8, 8, device=device) for _ in range(2)]
    layout = check.layout_of(params, rule)
    stages, buffers = FusedStages(layout, rule), new_buffers(layout, rule)
    state = [tensor.uniform_() for tensor in state_of(buffers, layout, rule)]
    initial, body = snapshot(state), torch.zeros(layout.body_bytes, dtype=torch.uint8, device=device)
    recipes = [Recipe(torch.randn_like(param), PLAIN, 1) for param in params]
    for value in (torch.nan, torch.inf, 1e30):
        recipes[1].gradient[7, 7] = value
        assert not stages.all_finite(recipes)
    stages.compress(body, buffers, recipes, stages.all_finite(recipes), step=0)
    assert not body.any()
    assert identical(snapshot(state), initial)

    recipes[1] = None
    stages.compress(body, buffers, recipes, stages.all_finite(recipes), step=0)
    assert body.view(2, -1).any(dim=1).tolist() == [True, False]
    for now, before in zip(snapshot(state), initial, strict=True):
        assert list(map(torch.equal, now, before)) == [False, True]

    weights, version = snapshot(params), params[1]._version
    stages.update(body.unsqueeze(0), torch.tensor([[0.0, 0.0], [1.0, 0.5]], device=device), step=0)
    assert identical(snapshot(params), [weights[0], weights[1] / 2])
    assert params[1]._version > version


CASES = {
    "defaults": shapes_case([(127, 64), (64,), (64, 64)], packets=3),
    "ragged": shapes_case([(35, 23), (5,), ()], chunk=20, topk=30, update="identity", alpha=0.5),
    "thin": shapes_case([(3, 200), (70, 17)], packets=1),
    "paper": shapes_case([(50, 60), (9,)], preset="paper"),
    "everything kept": shapes_case([(4, 4)], chunk=4, topk=16, value_bits=32, update="identity"),
    "largest topk": shapes_case([(64, 64)], packets=1, topk=256),
    "smallest topk": shapes_case([(64, 64)], topk=1),
    "dtypes and strides": dtypes_and_strides,
    "extreme gradients": extreme_gradients,
    "same bytes": same_bytes_as_the_torch_path,
    "resting": resting,
}


def run_case(name, device):
    torch.manual_seed(0)
    CASES[name](device)


def run_on_first_rank(function, *args):
    if rank() == 0:
        function(*args)


@pytest.mark.parametrize("name", CASES)
def test_matches_the_torch_path(interpreters, name):
    interpreters(run_on_first_rank, run_case, name, "cpu")


def train_briefly(fused):
    torch.manual_seed(rank())
    weight = torch.randn(8, 8, requires_grad=True)
    optimizer = DeMo([weight], lr=0.1, weight_decay=0.1, chunk=8, topk=7, fused=fused)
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


def choose(trouble=None, **options):
    """The name of the stages, and the warnings. Only rank 1 has trouble, and only rank 1 has parameters."""
    rule = Rule(DeMoOptions(**{"chunk": 4, "topk": 3, **options}))
    params = [torch.zeros(4, 4, dtype=torch.float64 if trouble == "float64" else None)] if rank() else []
    check.check_tile.cache_clear()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        if trouble == "missing":
            patch.setitem(sys.modules, "triton", None)
            for name in [name for name in sys.modules if name.startswith("lightning_demo.kernels.")]:
                patch.delitem(sys.modules, name)
        elif trouble == "wrong":
            split_dct = sys.modules[FusedStages.__module__].split_dct
            patch.setattr(f"{FusedStages.__module__}.split_dct", lambda *args: 1.01 * split_dct(*args))
        stages = choose_stages(check.layout_of(params, rule), rule, Link().all_gather_object)
    return type(stages).__name__, [str(warning.message) for warning in caught if warning.category is UserWarning]


@pytest.mark.parametrize(("trouble", "reason"), [("missing", "triton"), ("wrong", "the momentum differs")])
def test_all_ranks_fall_back_with_a_warning(interpreters, trouble, reason):
    for name, (message,) in interpreters(choose, trouble):
        assert name == "Stages"
        assert "failed on rank 1" in message
        assert reason in message


def choose_for_what_is_not_covered():
    options = [{"fused": False}, {"transform": "random"}, {"chunk": 65}, {"chunk": 64, "topk": 257}]
    return [choose("float64"), *(choose(**some) for some in options)]


def test_what_is_not_covered_takes_the_torch_path_quietly(interpreters):
    assert interpreters(choose_for_what_is_not_covered) == [[("Stages", [])] * 5] * 2


class Compiling(FusedStages):
    """Compiles each kernel for the arguments that it would be launched with."""

    def __init__(self, layout, rule, capability):
        super().__init__(layout, rule)
        self.target, self.compiled = triton.backends.compiler.GPUTarget("cuda", capability, 32), {}

    def _launch(self, kernel, plan, *args, **options):
        signature, constants, aligned = {}, {}, {}
        for param, value in zip(kernel.params, (*args, plan.spec), strict=True):
            if param.is_constexpr or value is None:
                signature[param.name], constants[param.name] = "constexpr", value
            else:
                signature[param.name] = param.annotation_type or triton.runtime.jit.mangle_type(value)
                if torch.is_tensor(value) and not param.do_not_specialize:
                    aligned[param.num,] = [["tt.divisibility", 16]]
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        self.compiled[kernel.__name__] = triton.compile(source, self.target, options)


@pytest.mark.parametrize(("capability", "tensor_cores"), [(90, "wgmma.mma_async"), (80, "mma.sync")])
def test_compiles(capability, tensor_cores):
    rule, weight = Rule(DeMoOptions()), torch.zeros(64, 64)
    layout, recipes = check.layout_of([weight], rule), [Recipe(weight, PLAIN, 1)]
    stages, body = Compiling(layout, rule, capability), torch.zeros(layout.body_bytes, dtype=torch.uint8)
    stages.compress(body, new_buffers(layout, rule), recipes, stages.all_finite(recipes), step=0)
    stages.update(body.unsqueeze(0), torch.ones(1, 2), step=0)
    assert len(stages.compiled) == 4
    for name, kernel in stages.compiled.items():
        assert kernel.asm["cubin"]
        assert "atom." not in kernel.asm["ptx"]
        assert (tensor_cores in kernel.asm["ptx"]) == (name in ("compress_kernel", "update_kernel"))
