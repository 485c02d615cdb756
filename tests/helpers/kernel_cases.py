"""Checks of the Triton kernels that run both under the interpreter and on a GPU. Importing it needs Triton."""

import sys
from contextlib import contextmanager
from functools import cache, partial
from unittest import mock

import mtdao_runs
import pytest
import torch
import triton
from ranks import identical, rank, snapshot
from recording import recorded_warnings
from torch.utils._pytree import tree_map_only

from lightning_demo.compression.compressor import TileCompressor
from lightning_demo.compression.dispatch import choose_compressor
from lightning_demo.compression.inputs import Conditioning, GradInput, Moments, Received, moment_dtype
from lightning_demo.compression.kernels import check
from lightning_demo.compression.kernels import compressor as fused_module
from lightning_demo.compression.kernels.compressor import FusedCompressor
from lightning_demo.compression.layout import Compression, Layout
from lightning_demo.compression.transforms import signs
from lightning_demo.distributed.communicator import Communicator
from lightning_demo.job.takeover import take_over
from lightning_demo.methods.demo.kernels.check import compare_ops
from lightning_demo.methods.demo.kernels.launch import FusedOps
from lightning_demo.methods.demo.parameter_ops import Undoing
from lightning_demo.methods.demo.rules import DeMoRule
from lightning_demo.methods.mtdao import dispatch, local
from lightning_demo.methods.mtdao.agreed import AgreedWeights
from lightning_demo.methods.mtdao.kernels import launch as local_kernels
from lightning_demo.methods.mtdao.kernels.launch import norm_in_kernels
from lightning_demo.methods.mtdao.rules import MTDAORule
from lightning_demo.ops import shared_moment, triton_support
from lightning_demo.ops.reductions import checksum
from lightning_demo.ops.sketch import sketch_in_kernel, sketch_in_torch
from lightning_demo.ops.stash import pairs_of
from lightning_demo.optim import MTDAO, DeMo
from lightning_demo.options import DeMoOptions, MTDAOOptions
from lightning_demo.sync.params import Param
from lightning_demo.torch_patches import unseen_by_autograd

PLAIN = Conditioning(maximize=False, l2=0.0, beta2=0.9, eps=1e-8, lead=3.0)


def layout_of(params, rule):
    return Layout.of(params, rule.compression, orthogonalized=rule.update == "local_muon")


def inputs_for(layout, gradients, conditioning=PLAIN, number=1):
    """With random moments where the rule has any. After the first gradient there is a shared one too."""

    def moments(slot):
        first, second = torch.rand(2, *slot.tensor.shape, device=layout.device).to(moment_dtype(slot.tensor.dtype))
        own, mean = torch.rand(2, slot.tiling.rows + slot.tiling.cols, device=layout.device)
        packed = shared_moment.packed(own, mean, slot.tiling.cols, 1)
        row_factors = 1 + torch.rand(slot.tiling.rows, device=layout.device) if slot.index % 2 else None
        shared = shared_moment.SharedMoment.of(packed, slot.tiling.cols, row_factors)
        return Moments(first - 0.5, *(() if slot.is_orthogonalized else (second, shared if number > 1 else None)))

    return [
        GradInput(gradient, conditioning, number, moments(slot) if layout.settings.normalizes else None)
        for slot, gradient in zip(layout.slots, gradients, strict=True)
    ]


def compare(params, gradients, rule, conditioning=PLAIN):
    """Send each list of gradients as a packet, and apply them all from rows of a wider tensor."""
    layout = layout_of(params, rule)
    buffers = layout.new_buffers()
    packets = torch.zeros(len(gradients), 3 + layout.body_bytes, dtype=torch.uint8, device=layout.device)
    for number, some in enumerate(gradients):
        inputs = inputs_for(layout, some, conditioning, number + 1)
        packets[number, 3:] = check.compare_compress(layout, buffers, inputs)
    before = snapshot(params)
    rates = torch.tensor([[0.25 + 0.125 * index, 0.125] for index in range(len(params))], device=layout.device)
    check.compare_update(layout, packets[:, 3:], rates)
    assert not any(map(torch.equal, before, snapshot(params)))


def shapes_case(shapes, packets=2, **options):
    def case(device):
        params, *gradients = ([torch.randn(shape, device=device) for shape in shapes] for _ in range(1 + packets))
        compare(params, gradients, DeMoRule(DeMoOptions.from_keywords(options)))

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
    rule = DeMoRule(DeMoOptions(chunk=16, topk=16), "adam", coupled_decay=True)
    compare(params, [gradients], rule, Conditioning(maximize=True, l2=0.5, beta2=0.9, eps=0.1))


def extreme_gradients(device):
    """Zeros, ties, a coefficient that takes every pulse, and sizes far outside fp16's range."""
    rule = DeMoRule(DeMoOptions(chunk=8, topk=7, update="identity"))
    noise = torch.randn(8, 8, device=device)
    for gradient in (torch.ones_like(noise), 1e-15 * noise, 1e15 * noise):
        compare([torch.zeros_like(noise)], [[gradient]], rule)
    few = torch.zeros(5, 7, device=device)
    few[4, 5] = 2.0
    for value_bits in (1, 32):
        rule = DeMoRule(DeMoOptions(chunk=8, topk=16, transform="identity", update="sign", value_bits=value_bits))
        gradients = [few, torch.zeros_like(few), torch.randn_like(few).sign()]
        compare([torch.randn_like(few) for _ in gradients], [gradients], rule)


def same_bytes_as_the_torch_path(device):
    """Twice, so that nothing of one step may reach the next."""
    gradients = torch.randn(2, 64, 64, device=device) ** 5  # so that positions repeat
    for value_bits in (1, 32):
        rule = DeMoRule(DeMoOptions(transform="identity", update="sign", value_bits=value_bits))
        layout = layout_of([torch.zeros_like(gradients[0])], rule)
        both = TileCompressor(layout), FusedCompressor(layout)
        for gradient in gradients:
            inputs = [GradInput(gradient)]
            bodies = torch.zeros(2, layout.body_bytes, dtype=torch.uint8, device=device)
            for compressor, body in zip(both, bodies, strict=True):
                compressor.compress(body, layout.new_buffers(), inputs, compressor.all_finite(inputs), step=0)
            assert bodies.any()
            assert torch.equal(*bodies)


def an_owner_relays_what_a_worker_would_send(device):
    """In three calls, given the sum. The error of a tile that is not applied is neither sent nor changed."""
    settings = Compression(chunk=8, topk=5, vector_density=1, transform="identity", beta=1.0, alpha=1.0)
    layout, yes = Layout.of([torch.zeros(14, 6, device=device)], settings), torch.tensor(True, device=device)
    plain, errors = TileCompressor(layout), torch.randn(2, 7, 6, device=device)
    bodies, expected = torch.zeros(2, 3, layout.body_bytes, dtype=torch.uint8, device=device)
    for body in bodies:
        plain.compress(body, layout.new_buffers(), [GradInput(torch.randn(14, 6, device=device))], yes, step=0)
    total, (key,) = layout.slots[0].tensor, layout.new_buffers()
    total[:7] = 2 * errors[0]
    plain.update(bodies, torch.tensor([[-0.5, 0]]), step=0)
    left = {key: total.view(2, 7, 6).clone()}
    for row in expected:
        plain.compress(row, left, [GradInput(torch.zeros_like(total))], yes, step=0)

    received = Received(bodies, weight=0.5, unit=2.0, is_applied=[torch.tensor([True, False], device=device)])
    for compressor in (plain, FusedCompressor(layout)):
        rows, buffers = torch.zeros_like(expected), {key: errors.clone()}
        compressor.relay(rows, buffers, received)
        assert identical([rows, buffers[key]], [expected, errors])
        compressor.settle(rows, buffers, received)
        torch.testing.assert_close(buffers[key], torch.stack([left[key][0] / 2, errors[1]]))


def an_update_is_no_write(device):
    """Also at ragged edges, whose padding a packet may have values for, and in a vector whose signature cancels."""
    params = [torch.randn(9, 9, device=device).bfloat16(), torch.randn(7, device=device)]
    layout = layout_of(params, DeMoRule(DeMoOptions(chunk=8, topk=64)))
    compressor, factors = FusedCompressor(layout), signs(7, layout.device)
    params[1] -= factors * (factors @ params[1]) / (factors @ factors)
    buffers = {key: buffer + 1 for key, buffer in layout.new_buffers().items()}
    body = torch.zeros(layout.body_bytes, dtype=torch.uint8, device=device)
    compressor.compress(body, buffers, inputs_for(layout, list(map(torch.randn_like, params))), factors.any(), step=0)
    after = compressor.update_and_sign(body.unsqueeze(0), torch.tensor([[0.5, 0.1], [1e-7, 0.1]], device=device), 0)
    never = [torch.zeros(bucket.tiles, dtype=torch.int64, device=device) for bucket in layout.buckets]
    changes, _ = compressor.find_writes(after, compressor.signatures(), never, step=1, since=0)
    assert not torch.cat(changes).any()


def resting(device):
    rule = DeMoRule(DeMoOptions(chunk=8, topk=7))
    params = [torch.randn(8, 8, device=device) for _ in range(2)]
    layout = layout_of(params, rule)
    compressor, buffers = FusedCompressor(layout), layout.new_buffers()
    state = [tensor.uniform_() for tensor in buffers.values()]
    initial, body = snapshot(state), torch.zeros(layout.body_bytes, dtype=torch.uint8, device=device)
    inputs = inputs_for(layout, list(map(torch.randn_like, params)))
    for value in (torch.nan, torch.inf, 1e30):
        inputs[1].gradient[7, 7] = value
        assert not compressor.all_finite(inputs)
    compressor.compress(body, buffers, inputs, compressor.all_finite(inputs), step=0)
    assert not body.any()
    assert identical(snapshot(state), initial)

    inputs[1] = None
    compressor.compress(body, buffers, inputs, compressor.all_finite(inputs), step=0)
    assert body.view(2, -1).any(dim=1).tolist() == [True, False]
    for now, before in zip(snapshot(state), initial, strict=True):
        assert list(map(torch.equal, now, before)) == [False, True]

    weights, version = snapshot(params), params[1]._version
    compressor.update(body.unsqueeze(0), torch.tensor([[0.0, 0.0], [1.0, 0.5]], device=device), step=0)
    assert identical(snapshot(params), [weights[0], weights[1] / 2])
    assert params[1]._version > version


@contextmanager
def counting_what_torch_steps():
    """The shapes that MT-DAO's kernel leaves to the torch path."""
    shapes, step_in_torch = set(), local.step_in_torch

    def step(rule, items, *args):
        shapes.update(item.gradient.shape for item in items)
        step_in_torch(rule, items, *args)

    with mock.patch.object(local, "step_in_torch", step):
        yield shapes


def local_steps_follow_torchs_optimizers(device):
    """With one momentum that has all the weight, and nobody to average with, MT-DAO is the user's optimizer."""
    plain = {"betas": 0.9, "omegas": 1.0, "gain": 1.0, "momentum_warmup": 0.0}
    for cls, settings, options in (
        (torch.optim.AdamW, {}, plain),
        (torch.optim.Adam, {"maximize": True}, plain),
        (torch.optim.SGD, {}, {}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}, {}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}, {}),
    ):
        data = torch.randn(5000, device=device)
        results = []
        for is_ours in (True, False):
            flat, generator = data.clone(), torch.Generator(device).manual_seed(0)
            kernel = flat[4400:4544].view(4, 3, 3, 4).permute(0, 3, 1, 2)
            params = [flat[:2100], flat[2101:4300], kernel, flat[4600:].view(20, 20)[:, :7]]
            groups = [{"params": params[:1], "lr": 0.03}, {"params": params[1:]}]
            optimizer = cls(groups, lr=0.1, weight_decay=0.1, **settings)
            if is_ours:
                take_over(optimizer, MTDAOOptions.from_keywords(options))
            with counting_what_torch_steps() as left_over:
                for _ in range(3):
                    for param in params:
                        param.grad = torch.empty_like(param).normal_(generator=generator)
                    optimizer.step()
            assert left_over == ({(20, 7)} if is_ours else set())
            results.append(flat)
        torch.testing.assert_close(*results)


def local_steps_with_a_measured_gain_and_adams_momentum(device):
    rule, group = MTDAORule(MTDAOOptions(), "adam"), {"lr": 0.1, "weight_decay": 0.1, "betas": (0.8, 0.9)}
    initial, *gradients = torch.randn(3, 50, device=device)
    for each, gain in ((rule, 2.5), (rule.on_shared_gradients, 1.0)):
        results = []
        for step in (local.step_in_torch, local_kernels.step_in_kernels):
            param, entry = Param(initial.clone(), 0, group), {"step": 20}
            for gradient in gradients:
                step(each, [local.LocalInput(param, entry, gradient, gain)], None, None)
            results.append(param.weights)
        torch.testing.assert_close(*results)


def local_steps_round_16_bit_weights_once(device):
    for dtype in (torch.bfloat16, torch.float16):
        initial, gradient = torch.randn(2, 2100, device=device).to(dtype)
        narrow, wide = initial.clone(), initial.float()
        narrow.grad, wide.grad, version = gradient, gradient.float(), narrow._version
        with counting_what_torch_steps() as left_over:
            MTDAO([narrow, wide], lr=0.01, weight_decay=1.0).step()
        assert not left_over
        assert narrow._version > version
        assert not torch.equal(narrow, initial)
        assert torch.equal(narrow, wide.to(dtype))


class Wrapper(torch.Tensor):
    """Like torchao's float8 weights, it has no storage of its own."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        result = function(*tree_map_only(cls, lambda each: each.inner, args), **kwargs or {})
        keeps_class = function in (torch.ops.aten.detach.default, torch.ops.aten.view.default)
        return cls(result) if keeps_class else result


def tensors_with_no_address(device):
    initial, gradient = torch.randn(2, 8, 8, device=device)
    for build in (partial(DeMo, chunk=8, topk=7, update="sign"), MTDAO):
        results = []
        for wrap_weight, wrap_gradient in ((torch.clone, torch.clone), (Wrapper, torch.clone), (torch.detach, Wrapper)):
            weight = wrap_weight(values := initial.clone()).requires_grad_()
            weight.grad = wrap_gradient(gradient)
            build([weight], lr=0.1).step()
            results.append(values if type(weight) is Wrapper else weight.detach())
        assert not torch.equal(results[0], initial)
        torch.testing.assert_close(results[1:], results[:1] * 2)


def norms(device):
    flat = torch.randn(15000, device=device)
    tensors = [flat[:9000], flat[9001:14000], flat[:0], flat[:5000].bfloat16(), flat[::2], flat[:9].double()]
    expected = torch.cat([tensor.double() for tensor in tensors]).norm()
    torch.testing.assert_close(norm_in_kernels(tensors, flat.device), expected.float())
    for value in (torch.nan, torch.inf, 1e30):
        flat[8999] = value
        assert not norm_in_kernels(tensors, flat.device).isfinite()


def operations_on_parameters(device):
    def new_weights():
        torch.manual_seed(0)
        shapes = [(33, 65), (34, 68), (130,), (), (6, 4, 3, 3), (2, 9, 20)]
        weights = [torch.randn(shape, device=device) for shape in shapes]
        weights[4] = weights[4].contiguous(memory_format=torch.channels_last).bfloat16()
        return [*weights[:5], weights[5].half()[..., :18]]

    compare_ops(new_weights)


def steps_that_must_be_zero(device):
    """Of weights that have only decayed, beside an empty shard and a parameter that had no gradient."""
    before = [torch.randn(shape, device=device) for shape in ((0, 4), (9, 8), (9, 8), (5,))]
    before[2] = before[2].bfloat16()
    weights, copies = [each * (1 - 0.0123) for each in before], [each.clone() for each in before]
    FusedOps(weights).undo_steps(copies, [*[Undoing(0.0123, True, None)] * 3, None])
    assert identical(weights, before)
    assert not any(each.any() for each in copies[:3])


def sketches(device):
    """The long tensor takes two programs, and the short ones wrap around a row."""
    flat = torch.randn(140000, device=device)
    tensors = [flat[1:], flat[:0], flat[:3000].bfloat16(), flat[:900].half(), flat[:2400].view(40, 60).T, flat[5]]
    for width, some in ((17, tensors[1:]), (1021, tensors)):
        actual, expected = (each(some, width, 3, flat.device) for each in (sketch_in_kernel, sketch_in_torch))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def checksums_and_copies(device):
    """Whole and ragged blocks, aligned or not, and tensors that the kernels leave to torch."""

    def tensors():
        flat = torch.randn(15000, device=device)
        images = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
        narrow = [flat[:5000].bfloat16(), flat[:9].half(), flat[:9].double()]
        return [flat[:9000], flat[9001:14000], flat[:0], flat[14000], images, *narrow, flat[14001::2]]

    sources = tensors()
    assert dispatch.checksums(sources).tolist() == [int(checksum(each)) for each in sources]
    for parity in (0, 1):
        targets, flags = tensors(), torch.arange(len(sources), device=device) % 2 == parity
        expected = [(new if flag else old).clone() for flag, old, new in zip(flags, targets, sources, strict=True)]
        dispatch.copy_where_(flags, pairs_of(targets, sources))
        assert identical(targets, expected)
    assert all(dispatch._kernels_serve([each], each.device, "bits") for each in sources[:7])


def a_write_to_the_agreed_weights_stays(device):
    own, before = torch.randn(2, 3, 50, device=device)
    params = [Param(row.clone(), index, {}) for index, row in enumerate(own)]
    anchors, agreed = dict(zip(params, before.clone(), strict=True)), AgreedWeights()
    with unseen_by_autograd(param.tensor for param in params):
        agreed.show(anchors, has_drifted=True)
    assert identical([param.tensor for param in params], list(before))
    params[1].tensor.data[7] = before[1, 7] = 3.0
    agreed.hide(params, anchors)
    assert identical([param.tensor for param in params], [own[0], before[1], own[2]])
    assert identical(list(anchors.values()), list(before))
    assert agreed.take_written() == [params[1]]


CASES = {
    "checksums and copies": checksums_and_copies,
    "a write to the agreed weights": a_write_to_the_agreed_weights_stays,
    "operations on parameters": operations_on_parameters,
    "steps that must be zero": steps_that_must_be_zero,
    "sketches": sketches,
    "local_muon": shapes_case([(64, 64), (40, 9), (8, 200)], update="local_muon"),
    "defaults": shapes_case([(127, 64), (64,), (64, 64)], packets=3),
    "adam with the DCT": shapes_case([(70, 64), (64,)], transform="dct"),
    "ragged": shapes_case([(35, 23), (5,), ()], chunk=20, topk=30, update="identity", alpha=0.5),
    "thin": shapes_case([(3, 200), (70, 17)], packets=1),
    "paper": shapes_case([(50, 60), (9,)], preset="paper"),
    "everything kept": shapes_case([(4, 4)], chunk=4, topk=16, value_bits=32, update="identity"),
    "second topk": shapes_case([(64, 64), (64,)], topk=256),
    "third topk": shapes_case([(64, 64), (64,)], topk=1024),
    "smallest topk": shapes_case([(64, 64)], topk=1),
    "dtypes and strides": dtypes_and_strides,
    "extreme gradients": extreme_gradients,
    "same bytes": same_bytes_as_the_torch_path,
    "relaying": an_owner_relays_what_a_worker_would_send,
    "an update is no write": an_update_is_no_write,
    "resting": resting,
    "norms": norms,
    "tensors with no address": tensors_with_no_address,
    "local steps": local_steps_follow_torchs_optimizers,
    "16-bit local steps": local_steps_round_16_bit_weights_once,
    "local steps with a measured gain": local_steps_with_a_measured_gain_and_adams_momentum,
}


def run_case(name, device):
    torch.manual_seed(0)
    CASES[name](device)


def train_locally(settings, device):
    with mtdao_runs.as_on_a_large_gpu_model(), counting_what_torch_steps() as left_over:
        history = mtdao_runs.train(vars(settings), device=device)
    assert left_over == {(9, 4, 3, 3)}  # channels-last, and its gradient is not
    return history


@contextmanager
def in_trouble(trouble):
    """Yields the messages of the warnings in the block, once it has ended."""
    with pytest.MonkeyPatch.context() as patch, recorded_warnings(UserWarning) as messages:
        patch.setattr(check, "check_tile", check.check_tile.__wrapped__)
        patch.setattr(triton_support, "kernels_work", cache(triton_support.kernels_work.__wrapped__))
        if trouble == "missing":
            patch.setitem(sys.modules, "triton", None)
        elif trouble == "old":
            patch.setattr(triton, "__version__", "3.0.0")
        elif trouble == "wrong":
            split_dct, factors = fused_module.split_dct, local_kernels._factors
            patch.setattr(fused_module, "split_dct", lambda *args: 1.01 * split_dct(*args))
            patch.setattr(local_kernels, "_factors", lambda *args: [1.01 * factor for factor in factors(*args)])
        yield messages


def choose(trouble=None, device="cpu", **options):
    """The name of the stages, and the warnings. Only rank 1 has parameters, so only it meets the trouble."""
    rule = DeMoRule(DeMoOptions(**{"chunk": 4, "topk": 3, "transform": "dct", **options}))
    params = [torch.zeros(4, 4, dtype=torch.float64 if trouble == "float64" else None, device=device)] if rank() else []
    with in_trouble(trouble) as messages:
        compressor = choose_compressor(layout_of(params, rule), Communicator().all_gather_object)
    return compressor.__name__, messages


TROUBLES = [("missing", "triton"), ("old", "need Triton 3.6"), ("wrong", "differs from the torch path")]
