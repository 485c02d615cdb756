import csv
import importlib

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from lightning.fabric.plugins import MixedPrecision
from ranks import collectives, identical, rank, snapshot
from toys import adamw, loss_of, network, overflow_at, own_batches, plain_loop, schedule

from lightning_demo import CommSavings, DeMoStrategy
from lightning_demo.sync.engine import engine_of


def launched(cls=Fabric, strategy="demo", **arguments):
    fabric = cls(accelerator="cpu", devices=dist.get_world_size(), strategy=strategy, **arguments)
    fabric.launch()
    return fabric


def set_up(fabric):
    model = network(seed=rank())
    optimizer = adamw(model.parameters())
    scheduler = schedule(optimizer)
    model, optimizer = fabric.setup(model, optimizer)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(fabric, state, batches, accumulate=1):
    for group in batches.split(accumulate):
        state["optimizer"].zero_grad()
        for number, batch in enumerate(group, start=1):
            with fabric.no_backward_sync(state["model"], enabled=number < accumulate):
                fabric.backward(loss_of(state["model"], batch) / accumulate)
        state["optimizer"].step()
        state["scheduler"].step()
    return snapshot(state["model"].parameters())


def train_in(package, options):
    fabric = launched(importlib.import_module(package).Fabric, DeMoStrategy(**options) if options else "demo")
    state = set_up(fabric)
    with collectives() as names:
        weights = train(fabric, state, own_batches(), accumulate=2)
    assert names == ["all_gather"] * 4
    return weights


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
@pytest.mark.parametrize("options", [{}, {"topk": 8}])
def test_fabric_is_the_plain_optimizer(ranks, package, options):
    assert identical(*ranks(2).run(train_in, package, options), ranks(2).run(plain_loop, accumulate=2, **options)[0])


def save_and_resume(path):
    fabric = launched()
    state = set_up(fabric)
    train(fabric, state, own_batches()[:3])
    if rank() == 0:
        assert list(state["optimizer"].state_dict()["demo"]["workers"]) == [0]  # alone, so it must not wait
    fabric.save(path, state)
    fresh = set_up(fabric)
    fabric.load(path, fresh)
    return train(fabric, fresh, own_batches()[3:])


def test_resume_is_bit_exact(ranks, tmp_path):
    assert identical(*ranks(2).run(save_and_resume, tmp_path / "saved.ckpt"), ranks(2).run(plain_loop)[0])


def overflow_on_rank_1():
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256.0))
    fabric = launched(plugins=[precision])
    state = set_up(fabric)
    overflow_at(state["model"], step=2, ranks=[1])
    return train(fabric, state, own_batches()), precision.scaler.get_scale()


def test_overflow_on_one_rank(ranks):
    weights, scales = zip(*ranks(2).run(overflow_on_rank_1), strict=True)
    assert identical(*weights)
    assert scales == (128, 128)


def log_savings(folder):
    logger = CSVLogger(folder, name="", version="")
    fabric = launched(callbacks=[CommSavings()], loggers=logger)
    state = set_up(fabric)
    train(fabric, state, own_batches(3))
    logger.save()
    return engine_of(state["optimizer"])._space.plan.worker_bytes


def test_callback_logs_through_fabric(ranks, tmp_path):
    packet = ranks(2).run(log_savings, tmp_path)[0]
    with open(tmp_path / "metrics.csv") as file:
        totals = [float(row["comm/sent_bytes"]) for row in csv.DictReader(file)]
    # From the second step on, in bf16: the second moments' rows and columns, and the first moments' rows.
    moments = 2 * (2 * (70 + 20) + (1 + 70) + (1 + 20) + (70 + 20 + 1 + 1))
    assert totals == [packet, 2 * packet + moments, 3 * packet + 2 * moments]


def forget_the_optimizer():
    model = launched().setup(network())
    with pytest.raises(RuntimeError, match=r"never handed over.*fabric.setup\(\)"):
        adamw(model.parameters()).step()


def test_optimizer_that_was_not_set_up_is_refused(ranks):
    ranks(2).run(forget_the_optimizer)
