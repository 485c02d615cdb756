"""Lightning's own callbacks and flags, and habits of scripts, that train under DDP."""

import copy
from datetime import timedelta

import pytest
import torch
from fronts import METHODS, accelerator, trainer
from lightning.pytorch import callbacks
from lightning_toys import Toy
from marks import mostly_slow
from ranks import identical, snapshot
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import adamw, loader, loss_of, network, own_batches

from lightning_demo.sync.engine import engine_of


class Validated(Toy):
    def val_dataloader(self):
        return loader(2)

    def validation_step(self, batch):
        self.log("unsynced", loss_of(self.net, batch))

    def configure_optimizers(self):
        return adamw(param for param in self.parameters() if param.requires_grad)


class Clamped(Validated):
    def on_before_zero_grad(self, optimizer):
        for param in self.parameters():
            param.data.clamp_(-0.1, 0.1)


class Teacher(Validated):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def on_train_batch_end(self, *_):
        for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.1)


class SpectralNorm(Validated):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.net[0])


class SparseEmbedding(Validated):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 20, sparse=True)

    def training_step(self, batch):
        return loss_of(self.net, batch + self.table(batch.argmax(dim=1)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class EndsEpochsEarly(Validated):
    def on_train_batch_start(self, batch, index):
        return -1 if index == 5 else None


class OwnStep(Validated):
    def optimizer_step(self, epoch, index, optimizer, closure):
        optimizer.step(closure=closure)
        optimizer.param_groups[0]["lr"] = 0.01 / (1 + self.global_step)


class CopiesItself(Validated):
    def on_validation_end(self):
        assert identical(snapshot(copy.deepcopy(self.net).parameters()), snapshot(self.net.parameters()))


class RollsBack(Validated):
    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.best = copy.deepcopy(self.net.state_dict())
        self.net.load_state_dict(self.best)


class Reinitializes(Validated):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[2].reset_parameters()


class NewOptimizerEachEpoch(Validated):
    def on_train_epoch_start(self):
        self.trainer.strategy.setup_optimizers(self.trainer)


def saving(folder, **arguments):
    return {"enable_checkpointing": True, "callbacks": [callbacks.ModelCheckpoint(folder, **arguments)]}


SCRIPTS = (
    *(Clamped, Teacher, SpectralNorm, SparseEmbedding, EndsEpochsEarly),
    *(OwnStep, CopiesItself, RollsBack, Reinitializes, NewOptimizerEachEpoch),
)
FLAGS = {
    "SWA": lambda _: {"callbacks": [callbacks.StochasticWeightAveraging(0.01, 1, 1)], "limit_val_batches": 0},
    "EMA": lambda _: {"callbacks": [callbacks.WeightAveraging()]},
    "pruning": lambda _: {"callbacks": [callbacks.ModelPruning("l1_unstructured", amount=0.2)]},
    "growing accumulation": lambda _: {"callbacks": [callbacks.GradientAccumulationScheduler({0: 1, 1: 3})]},
    "best by an unsynced metric": lambda folder: saving(folder, monitor="unsynced", save_top_k=2, save_last=True),
    "weights only": lambda folder: saving(folder, save_weights_only=True, every_n_train_steps=3),
    "timed saves": lambda folder: saving(folder, train_time_interval=timedelta(milliseconds=50)),
    "max_time": lambda _: {"max_time": timedelta(milliseconds=300), "max_epochs": 10**4},
    "fast_dev_run": lambda _: {"fast_dev_run": 3},
    "overfit_batches": lambda _: {"overfit_batches": 2},
    "validation by steps": lambda _: {"val_check_interval": 5, "check_val_every_n_epoch": None, "max_steps": 19},
    "reloading": lambda _: {"reload_dataloaders_every_n_epochs": 1, "num_sanity_val_steps": 2},
    "clipping by value": lambda _: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    "double": lambda _: {"precision": "64-true"},
    "anomaly detection": lambda _: {"detect_anomaly": True},
}


def train(method, script, flags=None, folder=None):
    model = script()
    start = model.net[2].weight.detach().clone()
    trainer(method, **{"max_epochs": 3, "limit_train_batches": 7, **(FLAGS[flags](folder) if flags else {})}).fit(model)
    assert not torch.equal(start, model.net[2].weight.float())
    assert all(param.isfinite().all() for param in model.parameters())
    return snapshot(model.state_dict().values())


@pytest.mark.each_value_once
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("script", SCRIPTS)
def test_script_ends_with_one_model(ranks, method, script):
    assert identical(*ranks(2).run(train, method, script))


@pytest.mark.each_value_once
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("flags", FLAGS)
def test_trainer_feature_ends_with_one_model(ranks, tmp_path, method, flags):
    if flags == "EMA" and not hasattr(callbacks, "WeightAveraging"):
        pytest.skip("this Lightning has no WeightAveraging")
    assert identical(*ranks(2).run(train, method, Validated, flags, tmp_path))


def gan_under_accelerate(method, compiled):
    """Accumulation that does not divide the epoch, clipping, OneCycleLR and activation checkpointing."""
    host = accelerator(method, gradient_accumulation_steps=3, dynamo_backend="eager" if compiled else "no")
    parts = network(0), network(1, norm=True)
    optimizers = adamw(parts[0].parameters()), torch.optim.SGD(parts[1].parameters(), lr=0.01, momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizers[1], 0.02, total_steps=50)
    generator, critic, *optimizers, schedule = host.prepare(*parts, *optimizers, schedule)
    for index, batch in enumerate(own_batches(20)):
        with host.accumulate(generator, critic):
            host.backward(loss_of(lambda x: critic(checkpoint(generator, x, use_reentrant=False)), batch))
            if host.sync_gradients:
                host.clip_grad_norm_(critic.parameters(), 0.1)
            for optimizer in optimizers[index % 2 :]:
                optimizer.step()
                optimizer.zero_grad()
            schedule.step()
    assert [engine_of(optimizer.optimizer).steps for optimizer in optimizers] == [3, 6]
    host.wait_for_everyone()
    return snapshot([*parts[0].state_dict().values(), *parts[1].state_dict().values()])


@pytest.mark.parametrize("method", mostly_slow(METHODS, every=2))
def test_hand_written_loop_ends_with_one_model(ranks, method):
    forms = (False, True) if torch.__version__ >= "2.5" else (False,)  # 2.4 cannot checkpoint a compiled module
    assert identical(*(each for compiled in forms for each in ranks(2).run(gan_under_accelerate, method, compiled)))
