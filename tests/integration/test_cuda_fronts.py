"""The front ends on NCCL. Each rank passes for a host of its own, so that one GPU will do. More are used."""

import os
import signal
import time

import pytest
import torch
from fronts import FRONTS, METHODS, Run
from processes import Processes
from ranks import identical
from scenarios import Mishap, Overflowing, Uneven

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
both = pytest.mark.parametrize("method", METHODS)
LAYOUTS = {
    "ranks": {},
    "nodes": {"ranks_per_worker": 2, "overlap": True},
    "shards": {"ranks_per_worker": 2, "shard": True},
}


@pytest.fixture(scope="module")
def hosts():
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
    can_fork = {"CUDA_VISIBLE_DEVICES": gpus, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    server = Processes(**can_fork, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    yield lambda *runs, size=2, folder=None: server.run(as_host, runs, folder, size=size, per_node=1)
    server.stop()


def as_host(runs, folder):
    gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[int(os.environ["RANK"]) % len(gpus)]
    place = dict(os.environ)
    os.environ["NCCL_HOSTID"] = f"host{place['RANK']}"
    for number, run in enumerate(runs):
        os.environ.update(place)
        torch.save(run()["final"], folder / f"{number}_{place['RANK']}.pt")


def assert_one_model(hosts, folder, *runs, size=2):
    for ended in hosts(*runs, size=size, folder=folder).values():
        assert ended.status == 0, ended.output
        assert "Triton" not in ended.output
    finals = [torch.load(path) for path in folder.glob("*_*.pt")]
    assert len(finals) == size * len(runs)
    assert identical(*finals)
    assert all(weight.isfinite().all() for weight in finals[0])


@both
@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_evaluates_saves_and_resumes_exactly(hosts, tmp_path, layout, front, method):
    common = {"options": LAYOUTS[layout], "path": tmp_path / "saved", "norm": True}
    whole = Run(front, method, evaluate_every=3, save_after=(5,), **common)
    resumed = Run(front, method, resume_after=5, **common)
    assert_one_model(hosts, tmp_path, whole, resumed, size=2 if layout == "ranks" else 4)


class SavingLate(Run):
    """Rank 1 reads no loss, so its host would run ahead of rank 0's save."""

    def _loss(self, model, batch, step):
        return self.loss(model, batch, step)

    def _stepped(self, step, save):
        super()._stepped(step, lambda: (time.sleep(2), save()))


@both
def test_rank_0_saves_shards_alone(hosts, tmp_path, method):
    common = {"options": LAYOUTS["shards"], "path": tmp_path / "saved", "keeps_history": False}
    whole = SavingLate("fabric", method, save_after=(5,), saving_ranks=(0,), **common)
    assert_one_model(hosts, tmp_path, whole, Run("fabric", method, resume_after=5, **common))


@both
@pytest.mark.parametrize("front", ["trainer", "accelerate"])
def test_fp16_overflow_on_one_rank(hosts, tmp_path, front, method):
    assert_one_model(
        hosts, tmp_path, *(Overflowing(front, method, fp16=True, at=3, fused=each) for each in (False, True))
    )


@both
@pytest.mark.parametrize(
    ("what", "messages"),
    [("exception", ["Rank 1 failed with KeyError"]), ("SIGKILL", ["Rank 1 has stopped answering", "NCCL"])],
)
def test_failure_of_one_rank_ends_the_other(hosts, method, what, messages):
    survivor = hosts(Mishap("trainer", method, {"timeout": 40}, what=what))[0]
    assert survivor.status in (1, -signal.SIGABRT)  # torch's own watchdog may be first
    assert any(message in survivor.output for message in messages), survivor.output


@both
def test_uneven_batches_name_the_counts(hosts, method):
    for ended in hosts(Uneven("trainer", method, {"timeout": 40})).values():
        assert ended.status != 0
        assert "after 7 steps" in ended.output, ended.output
