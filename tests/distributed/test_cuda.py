"""What only a GPU can show."""

import gc
import os
import sys
import warnings
from functools import partial

import mtdao_runs
import pytest
import torch
import torch.distributed as dist
from commands import ACCELERATE, EXAMPLES, ROOT, succeed
from conformance import (
    STEPS,
    assert_matches_reference,
    assert_matches_reference_in_bf16,
    gradient,
    initial_weights,
    train,
)
from mtdao_runs import VARIANTS
from node_jobs import SETTINGS, Job, topology_of
from ranks import Ranks, free_port, identical, rank, snapshot
from torch.distributed.device_mesh import init_device_mesh

from lightning_demo.job.takeover import take_over
from lightning_demo.ops.shards import local
from lightning_demo.optim import MTDAO, DeMo
from lightning_demo.options import DeMoOptions
from lightning_demo.sync.engine import engine_of

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

from kernel_cases import CASES, TROUBLES, choose, run_case, train_locally
from torch.distributed.fsdp import fully_shard

FALLBACK = ".*'s Triton kernels failed"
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
    (assert_matches_reference_in_bf16 if update == "muon" else assert_matches_reference)(first, settings)


def test_the_defaults_match_the_equations():
    defaults = {"topk": 64, "chunk": 64, "beta": 0.993, "alpha": 1, "update": "adam", "transform": "identity"}
    assert_matches_reference(train({"eps": 0.3}, "cuda")[-1], {**defaults, "value_bits": 1, "eps": 0.3})


def new_gradients(params):
    for param in params:
        param.grad = torch.randn_like(param)


def train_with_kernels(function, *args):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", FALLBACK)
        return function(*args)


def test_two_gloo_ranks_on_one_gpu_match_the_equations(ranks):
    settings = {**SETTINGS, "gain": 1.5}
    histories = ranks(2).run(train_with_kernels, train, settings, "cuda")
    for after_step in zip(*histories, strict=True):
        assert identical(*after_step)
    assert_matches_reference(histories[0][-1], settings, workers=2)


@pytest.mark.parametrize(("trouble", "reason"), TROUBLES)
def test_two_gloo_ranks_fall_back_together(ranks, trouble, reason):
    for name, (message,) in ranks(2).run(choose, trouble, "cuda"):
        assert name == "TileCompressor"
        assert reason in message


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


def warmed_up(method, layers, **options):
    shapes = [(128, 64), (64,), (64, 16, 2, 2)] * layers
    params = [torch.randn(shape, device="cuda") for shape in shapes]
    params = [p.contiguous(memory_format=torch.channels_last) if p.dim() == 4 else p for p in params]
    optimizer = method([param.requires_grad_() for param in params], **options)
    for _ in range(2):
        new_gradients(params)
        optimizer.step()
    new_gradients(params)
    return optimizer


def step_behind_other_work(method, **options):
    optimizer = warmed_up(method, layers=2, **options)
    torch.cuda.synchronize()
    torch.cuda._sleep(1 << 31)
    busy = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not busy.query()


@pytest.mark.parametrize("method", [DeMo, MTDAO])
def test_a_step_does_not_wait_for_the_device(method):
    step_behind_other_work(method)


@pytest.mark.parametrize("method", [DeMo, MTDAO])
def test_launches_do_not_grow_with_the_parameters(method):
    def launches(layers):
        optimizer = warmed_up(method, layers)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            optimizer.step()
            torch.cuda.synchronize()
        return [event.name for event in profile.events() if "LaunchKernel" in event.name]

    assert 0 < len(launches(layers=100)) <= len(launches(layers=2))


def skip_without_memory(nbytes):
    gc.collect()
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < nbytes:
        pytest.skip(f"needs {nbytes / 1e9:.0f} GB of GPU memory")


@pytest.mark.parametrize("transposed", [False, True])
def test_offsets_past_two_to_the_31(transposed):
    """The last band of a huge matrix must move as the same band does alone."""
    rows, cols = (1 << 16) + 128, 1 << 15
    skip_without_memory(13 * rows * cols)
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


def test_a_local_step_past_two_to_the_31():
    count = (1 << 31) + 3000
    skip_without_memory(12 * count)
    weight = torch.zeros(count, dtype=torch.bfloat16, device="cuda")
    weight.grad = torch.zeros_like(weight)
    weight.grad[-5000:] = 1.0
    MTDAO([weight], lr=0.5, base="sgdm").step()
    assert not weight[:-5000].any()
    assert (weight[-5000:] == -0.5).all()


def move_to_nccl(port):
    """The ranks pass for two hosts, which talk through sockets. With too few GPUs to go round, each passes for a host
    of its own, as NCCL refuses two ranks of one host on one GPU.
    """
    size, gpus = dist.get_world_size(), torch.cuda.device_count()
    place = {"rank": rank(), "world_size": size, "device_id": torch.device("cuda", rank() % gpus)}
    host = 2 * rank() // size if gpus >= size else rank()
    os.environ.update(NCCL_HOSTID=f"host{host}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.init()  # or a device mesh would choose the GPU
    torch.cuda.set_device(place["device_id"])
    topology_of.cache_clear()
    dist.destroy_process_group()
    dist.init_process_group("nccl", f"tcp://127.0.0.1:{port}", **place)
    dist.barrier()


@pytest.fixture(scope="module")
def on_nccl():
    groups = {}

    def run(size, function, *args, **keywords):
        ranks = groups.setdefault(size, Ranks(size))
        if not ranks.run(is_nccl)[0]:
            ranks.run(move_to_nccl, free_port())
        return ranks.run(train_with_kernels, partial(function, *args, **keywords))

    yield run
    for ranks in groups.values():
        ranks.stop()


def is_nccl():
    return dist.get_backend() == "nccl"


class CudaJob(Job):
    def backward(self):
        for index, param in enumerate(self.params):
            grad = gradient(index, param.shape, self.engine.steps, self.topology.worker)
            param.grad = None if grad is None else grad.cuda()


def train_on_nodes(ranks_per_worker, **options):
    """Halfway through, it starts again from a checkpoint."""
    job = CudaJob(ranks_per_worker, initial_weights("cuda"), **options)
    job.run(STEPS // 2)
    saved = job.checkpoint()
    job.finish()
    job = CudaJob(ranks_per_worker, [weight.cuda() for weight in saved["weights"]], **options)
    job.optimizer.load_state_dict(saved["optimizer"])
    job.run(STEPS - STEPS // 2)
    return job.finish()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("workers", "each"), [(2, 1), (2, 2)])
def test_nccl_ranks_match_the_equations_across_a_checkpoint(on_nccl, workers, each, overlap):
    weights = on_nccl(workers * each, train_on_nodes, each, overlap=overlap, gain=1.5)
    assert identical(*weights)
    assert_matches_reference(weights[0], {**SETTINGS, "gain": 1.5, "overlap": overlap}, workers)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("workers", "each"), [(4, 1), (2, 2)])
def test_two_hops_on_nccl_match_the_equations_across_a_checkpoint(on_nccl, workers, each, overlap):
    options = {"exchange": "two_hops", "topk": 2, "value_bits": 32, "gain": 1.5, "overlap": overlap}
    weights = on_nccl(workers * each, train_on_nodes, each, **options)
    assert identical(*weights)
    assert_matches_reference(weights[0], {**SETTINGS, **options}, workers)


def test_a_second_default_group_on_nccl_trains_like_the_first(on_nccl):
    first = on_nccl(4, train_on_nodes, 2, gain=1.5)
    on_nccl(4, move_to_nccl, free_port())
    assert identical(*first, *on_nccl(4, train_on_nodes, 2, gain=1.5))


@pytest.mark.parametrize("name", ["adam", "overlap"])
def test_nccl_ranks_match_the_equations_of_mtdao(on_nccl, name):
    mtdao_runs.assert_matches_reference(on_nccl(2, train_locally, VARIANTS[name], "cuda"), VARIANTS[name])


@pytest.mark.parametrize("overlap", [False, True])
def test_nccl_ranks_do_not_wait_for_the_device(on_nccl, overlap):
    for exchange in ("all_gather", "two_hops"):
        on_nccl(2, step_behind_other_work, DeMo, overlap=overlap, exchange=exchange)


def train_shards(fused):
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicate", "shard"))
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Linear(16, 15, device="cuda"), mesh=mesh["shard"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    take_over(optimizer, DeMoOptions(**{**SETTINGS, "update": "identity"}, fused=fused), topology_of(2))
    history = [snapshot(map(local, model.parameters()))]
    torch.manual_seed(rank())
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(torch.randn(32, 16, device="cuda")).square().mean().backward()
        optimizer.step()
    return [*history, snapshot(map(local, model.parameters()))]


def test_fsdp2_shards_on_nccl_train_as_on_the_torch_path(on_nccl):
    fused, plain = (on_nccl(4, train_shards, fused) for fused in (True, False))
    assert not identical(*fused[0])
    assert identical(fused[0][-1], fused[2][-1])
    assert identical(fused[1][-1], fused[3][-1])
    torch.testing.assert_close(fused, plain, atol=1e-4, rtol=0)


def test_time_is_counted_and_state_follows_the_parameters():
    params = initial_weights("cuda")
    optimizer = DeMo(params)
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    torch.cuda.synchronize()
    assert engine_of(optimizer).traffic.take()["compress_seconds"] > 0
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
    assert "Triton" not in output
