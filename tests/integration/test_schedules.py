"""A restart on another number of ranks keeps the schedule, or says why it cannot. See also test_transformers.py."""

import contextlib
import io
import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path

import fronts
import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from marks import slow
from recording import warnings_of
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

from lightning_demo.strategies.resized_loader import resized

SAMPLES = 12  # 6 batches on two ranks, and 4 on three


def scheduler_of(kind, optimizer, total):
    if kind == "lambda":
        return lr_scheduler.LambdaLR(optimizer, lambda step: 1 + math.cos(math.pi * step / total))
    if kind == "flat at first":
        return lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 4 * (1 - step / total)))
    if kind == "one cycle":
        return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=total, cycle_momentum=False)
    return lr_scheduler.CosineAnnealingLR(optimizer, total)


@dataclass
class Result:
    rates: dict  # by step, from 0
    said: str
    warned: str

    def rates_from(self, step):
        return {number: rate for number, rate in self.rates.items() if number >= step}


@dataclass
class Fit:
    kind: str = "lambda"
    interval: str = "step"
    total: str = "estimated"  # or "in setup" or "by hand"
    method: str = "demo"
    max_epochs: int = 3
    max_steps: int = -1
    accumulation: int = 1
    samples: int = SAMPLES
    has_length: bool = True
    save_every: int | None = None  # steps, or else at the end of each epoch

    def __call__(self, folder, resume=None):
        saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=self.save_every, save_top_k=-1)
        arguments = {"max_epochs": self.max_epochs, "max_steps": self.max_steps, "use_distributed_sampler": True}
        arguments |= {"accumulate_grad_batches": self.accumulation, "callbacks": [saver] if folder else []}
        trainer = fronts.trainer(self.method, enable_checkpointing=bool(folder), **arguments)
        module, said = Module(self), io.StringIO()
        log, handler = logging.getLogger("lightning.pytorch.utilities.rank_zero"), logging.StreamHandler(said)
        log.addHandler(handler)
        _, warned = warnings_of(lambda: trainer.fit(module, ckpt_path=resume))
        log.removeHandler(handler)
        return Result(module.rates, said.getvalue(), warned)


class Module(pl.LightningModule):
    def __init__(self, fit):
        super().__init__()
        self.fit, self.net, self.rates = fit, torch.nn.Linear(2, 1), {}

    def setup(self, stage):
        if self.fit.total == "in setup":
            self.total = self.trainer.estimated_stepping_batches

    def train_dataloader(self):
        data = torch.ones(self.fit.samples, 2)
        return DataLoader(data if self.fit.has_length else fronts.Stream(data[:: self.trainer.world_size]))

    def training_step(self, batch):
        self.rates[self.global_step] = self.trainer.optimizers[0].param_groups[0]["lr"]
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        if self.fit.interval == "epoch":
            self.total = 3
        elif self.fit.total == "by hand":
            self.total = self.fit.max_epochs * SAMPLES // self.trainer.world_size
        elif self.fit.total == "estimated":
            self.total = self.trainer.estimated_stepping_batches
        optimizer = torch.optim.AdamW(self.parameters(), 0.1)
        scheduler = scheduler_of(self.fit.kind, optimizer, self.total)
        return [optimizer], [{"scheduler": scheduler, "interval": self.fit.interval}]


def at(folder, step):
    return Path(folder, f"step={step}.ckpt")


def on(ranks, size, run, *args):
    """Rank 0's result, since only it speaks."""
    results = ranks(size).run(run, *args)
    assert all(result.rates == results[0].rates for result in results)
    return results[0]


FITS = [
    # The ranks before and after, and the step of the checkpoint.
    (3, 2, 4, Fit("cosine")),
    slow((2, 3, 6, Fit("lambda", max_steps=16))),  # which three epochs on three ranks would not reach
    slow((2, 3, 5, Fit("lambda", save_every=5))),  # past the end of an epoch on three ranks
    slow((3, 2, 3, Fit("one cycle", accumulation=2, save_every=3, method="mtdao"))),
    slow((2, 3, 6, Fit("cosine", "epoch"))),
    slow((3, 2, 5, Fit("lambda", "epoch", max_epochs=-1, max_steps=11, save_every=5))),
]


@pytest.mark.parametrize(("before", "after", "step", "fit"), FITS)
def test_a_trainer_keeps_its_rates_and_its_last_step(ranks, tmp_path, before, after, step, fit):
    planned = on(ranks, before, fit, tmp_path)
    resumed = on(ranks, after, fit, None, at(tmp_path, step))
    assert resumed.rates == planned.rates_from(step) != {}
    assert resumed.said.count("To keep the schedule") == 1
    assert f"ends at step {len(planned.rates)}." in resumed.said
    assert "learning rates" not in resumed.warned


@pytest.fixture(scope="module")
def planned(ranks, tmp_path_factory):
    """12 steps on three ranks."""
    folder = tmp_path_factory.mktemp("planned")
    return folder, on(ranks, 3, Fit(save_every=2), folder)


@pytest.mark.slow
def test_the_plan_lasts_through_further_restarts(ranks, tmp_path, planned):
    folder, whole = planned
    on(ranks, 2, Fit(save_every=6), tmp_path, at(folder, 2))
    assert on(ranks, 2, Fit(), None, at(tmp_path, 6)).rates == whole.rates_from(6)
    back = on(ranks, 3, Fit(), None, at(tmp_path, 6))
    assert back.rates == whole.rates_from(6)
    assert "schedule" not in back.said
    assert "learning rates" not in back.warned


@pytest.mark.slow
def test_other_limits_and_accumulation_are_followed(ranks, planned):
    folder, whole = planned
    assert list(on(ranks, 2, Fit(max_epochs=4), None, at(folder, 10)).rates) == list(range(10, 16))
    assert list(on(ranks, 2, Fit(max_steps=11), None, at(folder, 10)).rates) == [10]
    assert on(ranks, 2, Fit(accumulation=2), None, at(folder, 6)).rates == whole.rates_from(6)


@pytest.mark.slow
def test_a_trainer_warns_where_it_cannot_keep_the_schedule(ranks, planned):
    last = at(planned[0], 10)
    assert "an epoch now has 3 steps" in on(ranks, 2, Fit(samples=6), None, last).warned
    assert "has no length" in on(ranks, 2, Fit(has_length=False, total="by hand"), None, last).warned
    for fit in (Fit(total="in setup"), Fit(total="by hand")):
        resumed = on(ranks, 2, fit, None, last)
        assert list(resumed.rates) == [10, 11]
        assert "built its LambdaLR differently" in resumed.warned


@pytest.mark.slow
def test_another_length_is_noticed_before_the_rates_show_it(ranks, tmp_path):
    fit = Fit("flat at first", total="by hand", max_epochs=2)
    on(ranks, 3, fit, tmp_path)
    assert "built its LambdaLR differently" in on(ranks, 2, fit, None, at(tmp_path, 4)).warned


@pytest.mark.slow
def test_a_checkpoint_without_a_plan_loads_with_a_warning(ranks, tmp_path, planned):
    checkpoint = torch.load(at(planned[0], 10), weights_only=True)
    del checkpoint["demo_schedule"]
    torch.save(checkpoint, tmp_path / "old.ckpt")
    assert (
        "from 3 ranks and this run has 2. It does not record" in on(ranks, 2, Fit(), None, tmp_path / "old.ckpt").warned
    )
    on(ranks, 2, Fit(method="ddp", max_epochs=2), tmp_path)
    assert "not have this run's 4 batches" in on(ranks, 3, Fit(), None, at(tmp_path, 12)).warned
    assert "does not record" not in on(ranks, 2, Fit(), None, at(tmp_path, 12)).warned


@pytest.mark.parametrize("batches", [2, 7])
def test_resized_epochs_go_through_all_the_data_in_turn(batches):
    loader = resized(DataLoader(range(5), batch_size=None), batches, lambda: 0)
    assert len(loader) == batches
    assert [sample for _ in range(5) for sample in loader] == list(range(5)) * batches


def test_each_pass_of_a_resized_epoch_is_shuffled_anew():
    data = range(20)
    samples = list(resized(DataLoader(data, None, sampler=DistributedSampler(data, 1, 0)), 40, lambda: 3))
    assert sorted(samples[:20]) == sorted(samples[20:]) == list(data)
    assert samples[:20] != samples[20:]


@dataclass
class Loop:
    """Accelerate's loop of 8 steps, which saves after 3 and 5."""

    kind: str
    scales_by_processes: bool = True
    steps_with_optimizer: bool = True

    def __call__(self, folder, resume=None, first=0):
        accelerator = fronts.accelerator(
            "demo", gradient_accumulation_steps=2, step_scheduler_with_optimizer=self.steps_with_optimizer
        )
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        total = 8 * (dist.get_world_size() if self.scales_by_processes else 3)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler_of(self.kind, optimizer, total))
        rates, said, warned = {}, io.StringIO(), ""
        if resume:
            with contextlib.redirect_stdout(said):
                _, warned = warnings_of(lambda: accelerator.load_state(resume))
        for step in range(first, 8):
            rates[step] = optimizer.param_groups[0]["lr"]
            for _ in range(2):
                with accelerator.accumulate(model):
                    accelerator.backward(model(torch.ones(2)).square().mean())
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
            if folder and step + 1 in (3, 5):
                accelerator.save_state(folder / str(step + 1))
        accelerator.wait_for_everyone()
        return Result(rates, said.getvalue(), warned)


@pytest.mark.parametrize(
    ("kind", "before", "after"), [("lambda", 3, 2), slow(("cosine", 2, 3)), slow(("one cycle", 3, 2))]
)
def test_a_loop_that_counts_steps_keeps_its_rates(ranks, tmp_path, kind, before, after):
    loop = Loop(kind)
    whole = on(ranks, before, loop, tmp_path / "first")
    resumed = on(ranks, after, loop, tmp_path / "second", tmp_path / "first" / "3", 3)
    assert resumed.rates == pytest.approx(whole.rates_from(3))
    assert "keeps the learning rates" in resumed.said
    assert "learning rates" not in resumed.warned
    for size in (before, after):
        again = on(ranks, size, loop, None, tmp_path / "second" / "5", 5)
        assert again.rates == pytest.approx(whole.rates_from(5))
        assert "learning rates" not in again.warned


@pytest.mark.slow
def test_any_other_loop_is_warned(ranks, tmp_path):
    loop = Loop("lambda", scales_by_processes=False)  # as when its length is that of a loader before prepare()
    whole = on(ranks, 3, loop, tmp_path)
    resumed = on(ranks, 2, loop, None, tmp_path / "5", 5)
    assert resumed.rates[6] == pytest.approx(0.1 * (1 + math.cos(math.pi * (5 * 3 + 2) / 24)))
    assert "from 3 processes and this run has 2, and a prepared scheduler moves" in resumed.warned
    unprepared = on(ranks, 2, replace(loop, steps_with_optimizer=False), None, tmp_path / "5", 5)
    assert "changes the number of steps in an epoch" in unprepared.warned

    (tmp_path / "5" / "demo_schedule.json").unlink()  # as DDP or an earlier release wrote it
    assert "a prepared scheduler moves" in on(ranks, 2, loop, None, tmp_path / "5", 5).warned
    assert on(ranks, 3, loop, None, tmp_path / "5", 5) == Result(whole.rates_from(5), "", "")
