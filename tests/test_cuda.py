"""What only a GPU can show."""

import sys

import pytest
import torch
from commands import ACCELERATE, EXAMPLES, succeed
from conformance import assert_matches_reference, initial_weights, train
from ranks import identical

from lightning_demo.optim import DeMo

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("update", ["adam", "sign", "identity", "muon"])
@pytest.mark.parametrize("transform", ["dct", "random"])
@pytest.mark.parametrize("value_bits", [1, 32])
def test_matches_the_equations_with_tf32_on(update, transform, value_bits):
    settings = {"topk": 7, "chunk": 8, "beta": 0.9, "alpha": 1.0}
    settings |= {"update": update, "transform": transform, "value_bits": value_bits}
    torch.set_float32_matmul_precision("high")
    try:
        first, second = train(settings, "cuda")[-1], train(settings, "cuda")[-1]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert identical(first, second)
    leeway = {"atol": 0.1, "least_trusted": 0.4} if update == "muon" else {}  # in bf16 there
    assert_matches_reference(first, settings, **leeway)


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
    assert f"40 steps, {gpus} worker" in succeed(
        *launcher, f"train_{front_end}.py", "--steps=40", cwd=EXAMPLES, env=visible
    )
