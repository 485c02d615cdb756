"""What only a GPU can show."""

import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from commands import ACCELERATE, EXAMPLES, ROOT, succeed
from conformance import assert_matches_reference, initial_weights, train
from ranks import free_port, identical, rank, snapshot

from lightning_demo.optim import DeMo

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

from test_kernels import CASES, run_case

FALLBACK = "DeMo's Triton kernels failed"
pytestmark = pytest.mark.filterwarnings(f"error:{FALLBACK}")


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_the_torch_path(name):
    run_case(name, "cuda")


@pytest.mark.parametrize("update", ["adam", "sign", "identity", "muon"])
@pytest.mark.parametrize(("transform", "fused"), [("dct", True), ("dct", False), ("random", True)])
@pytest.mark.parametrize("value_bits", [1, 32])
def test_matches_the_equations_with_tf32_on(update, transform, fused, value_bits):
    settings = {"topk": 7, "chunk": 8, "beta": 0.9, "alpha": 1.0}
    settings |= {"update": update, "transform": transform, "value_bits": value_bits}
    torch.set_float32_matmul_precision("high")
    try:
        first, second = (train({**settings, "fused": fused}, "cuda")[-1] for _ in range(2))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert identical(first, second)
    leeway = {"atol": 0.1, "least_trusted": 0.4} if update == "muon" else {}  # in bf16 there
    assert_matches_reference(first, settings, **leeway)


def new_gradients(params):
    for param in params:
        param.grad = torch.randn_like(param)


def train_with_kernels(function, *args):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", FALLBACK)
        return function(*args)


def test_two_gloo_ranks_on_one_gpu_match_the_equations(ranks):
    settings = {"topk": 7, "chunk": 8, "beta": 0.9, "alpha": 1.0, "update": "adam", "transform": "dct", "value_bits": 1}
    histories = ranks(2).run(train_with_kernels, train, settings, "cuda")
    for after_step in zip(*histories, strict=True):
        assert identical(*after_step)
    assert_matches_reference(histories[0][-1], settings, workers=2)


def train_full_tiles():
    """Rank 1's weights are laid out differently, and its gradient overflows once."""
    torch.manual_seed(rank())
    params = [torch.randn(1024, 1024, device="cuda").to(dtype) for dtype in (torch.float32, torch.bfloat16)]
    params = [(param.T if rank() else param).requires_grad_() for param in params]
    optimizer = DeMo(params, lr=0.01, weight_decay=0.1)
    history = [snapshot(params)]
    for step in range(5):
        new_gradients(params)
        if (step, rank()) == (2, 1):
            params[0].grad[5, 5] = torch.inf
        optimizer.step()
        history.append(snapshot(params))
    return history


def test_two_gloo_ranks_on_one_gpu_keep_the_same_bits(ranks):
    first, second = ranks(2).run(train_with_kernels, train_full_tiles)
    assert all(map(identical, first, second))
    assert not any(map(identical, first, first[1:]))
    assert all(weight.isfinite().all() for weight in first[-1])


def test_a_lone_nccl_rank_trains_like_no_group():
    alone = train_full_tiles()
    dist.init_process_group("nccl", f"tcp://127.0.0.1:{free_port()}", rank=0, world_size=1)
    try:
        dist.barrier()
        assert all(map(identical, train_full_tiles(), alone))
    finally:
        dist.destroy_process_group()


def warmed_up(layers):
    shapes = [(128, 64), (64,), (64, 16, 2, 2)] * layers
    params = [torch.randn(shape, device="cuda") for shape in shapes]
    params = [p.contiguous(memory_format=torch.channels_last) if p.dim() == 4 else p for p in params]
    optimizer = DeMo([param.requires_grad_() for param in params])
    for _ in range(2):
        new_gradients(params)
        optimizer.step()
    new_gradients(params)
    return optimizer


def test_a_step_does_not_wait_for_the_device():
    optimizer = warmed_up(layers=2)
    torch.cuda.synchronize()
    torch.cuda._sleep(1 << 31)
    busy = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not busy.query()


def test_launches_do_not_grow_with_the_parameters():
    def launches(layers):
        optimizer = warmed_up(layers)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            optimizer.step()
            torch.cuda.synchronize()
        return [event.name for event in profile.events() if "LaunchKernel" in event.name]

    assert 0 < len(launches(layers=40)) <= len(launches(layers=2))


@pytest.mark.parametrize("transposed", [False, True])
def test_offsets_past_two_to_the_31(transposed):
    """The last band of a huge matrix must move as the same band does alone."""
    rows, cols = (1 << 16) + 128, 1 << 15
    if torch.cuda.mem_get_info()[0] < 13 * rows * cols:
        pytest.skip("needs 28 GB of GPU memory")
    gradient = torch.randn(64, cols, device="cuda").bfloat16()

    def last_band(rows):
        weight = torch.zeros((cols, rows) if transposed else (rows, cols), dtype=torch.bfloat16, device="cuda")
        weight = (weight.T if transposed else weight).requires_grad_()
        weight.grad = torch.zeros_like(weight)
        weight.grad[-64:] = gradient
        optimizer = DeMo([weight], lr=0.5)
        for _ in range(2):
            optimizer.step()
        assert not weight[:-64].any()
        return weight.detach()[-64:].clone()

    expected = last_band(64)
    assert expected.any()
    assert torch.equal(last_band(rows), expected)


def test_time_is_counted_and_state_follows_the_parameters():
    params = initial_weights("cuda")
    optimizer = DeMo(params)
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    torch.cuda.synchronize()
    assert optimizer._engine.traffic.take()["compress_seconds"] > 0
    assert all(entry["momentum"].is_cuda for entry in optimizer.state.values())


@pytest.mark.parametrize("front_end", ["lightning", "accelerate"])
def test_examples_on_nccl(front_end):
    gpus = torch.cuda.device_count()
    launcher = [sys.executable]
    if front_end == "accelerate":
        launcher = [ACCELERATE, "launch", "--config=demo.yaml", f"--num_processes={gpus}", "--mixed_precision=fp16"]
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus)))}
    visible["PYTHONPATH"] = str(ROOT)
    output = succeed(*launcher, f"train_{front_end}.py", "--steps=40", cwd=EXAMPLES, env=visible)
    assert f"40 steps, {gpus} worker" in output
    assert FALLBACK not in output
