"""The Trainer, on ranks that are already connected. test_launch_lightning.py has those that it starts itself."""

import contextlib
import csv
import io
import logging
import math
import sys
import warnings

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import MixedPrecision
from lightning_toys import StandaloneToy, Toy, Validating, fit, quiet
from lightning_utilities.core import rank_zero
from ranks import collectives, identical, rank
from toys import adamw, loss_of, network, overflow_at, plain_loop

from lightning_demo import CommSavings, DeMoStrategy
from lightning_demo.optim import DeMo
from lightning_demo.sync.engine import engine_of


def history_of(standalone=False, options=None, **arguments):
    model = StandaloneToy() if standalone else Toy()
    strategy = "demo" if options is None else DeMoStrategy(**options)
    fit(model, pytorch_lightning if standalone else pl, strategy=strategy, **arguments)
    return model.history


def assert_in_step(histories):
    for after_step in zip(*histories, strict=True):
        assert identical(*after_step)
    assert not identical(histories[0][0], histories[0][-1])


@pytest.mark.each_value_once
@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("standalone", [False, True])
@pytest.mark.parametrize("options", [None, {"topk": 8, "update": "muon"}])
def test_trainer_is_the_plain_optimizer(ranks, workers, standalone, options):
    histories = ranks(workers).run(history_of, standalone, options)
    assert_in_step(histories)
    assert identical(histories[0][-1], ranks(workers).run(plain_loop, **options or {})[0])


def test_accumulation_and_clipping(ranks):
    histories = ranks(2).run(history_of, accumulate_grad_batches=2, gradient_clip_val=0.1)
    assert identical(histories[0][-1], histories[1][-1], ranks(2).run(plain_loop, accumulate=2, clip=0.1)[0])


class Casting(Toy):
    def training_step(self, batch):
        return loss_of(self.net, batch.to(self.net[0].weight.dtype))


def history_in(precision):
    model = Casting()
    fit(model, precision=precision, gradient_clip_val=1.0)
    return model.history


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precision(ranks, precision):
    assert_in_step(ranks(2).run(history_in, precision))


def collectives_in(steps, strategy):
    with collectives() as names:
        fit(Toy(norm=True), strategy=strategy, max_steps=steps)
    return names


def test_one_all_gather_a_step_and_no_all_reduce(ranks):
    runs = {name: [ranks(2).run(collectives_in, steps, name)[0] for steps in (3, 7)] for name in ("ddp", "demo")}

    def added_by_four_steps(strategy, name):
        short, long = runs[strategy]
        return long.count(name) - short.count(name)

    assert added_by_four_steps("ddp", "all_reduce") >= 4  # so the count can see one
    assert added_by_four_steps("demo", "all_reduce") == 0
    assert added_by_four_steps("demo", "all_gather") == 4
    assert added_by_four_steps("demo", "broadcast") == 0  # not even Lightning's own, for SIGTERM


def report(folder, own_callback):
    messages, printed = io.StringIO(), io.StringIO()
    handler = logging.StreamHandler(messages)
    rank_zero.log.addHandler(handler)
    with contextlib.redirect_stdout(printed):
        trainer = fit(
            Toy(),
            strategy=DeMoStrategy(topk=64),  # so that all packets have one size
            logger=pl.loggers.CSVLogger(folder, name="", version=""),
            log_every_n_steps=4,
            callbacks=[CommSavings(prog_bar=False, table=False)] if own_callback else [],
        )
    rank_zero.log.removeHandler(handler)
    assert sum(isinstance(callback, CommSavings) for callback in trainer.callbacks) == 1
    return (
        engine_of(trainer.optimizers[0])._space.plan.worker_bytes,
        trainer.progress_bar_metrics,
        messages.getvalue(),
        printed.getvalue(),
    )


def test_savings_reach_the_logger_the_bar_and_the_table(ranks, tmp_path):
    (packet, bar, messages, printed), *others = ranks(3).run(report, tmp_path, own_callback=False)
    gradient_bytes = 4 * sum(param.numel() for param in network().parameters())
    # The second moments' row and column means, and a number for each row of the first moments, are shared after steps
    # 2, 3, 4 and 6. In each of two hops, a third of them goes to both other workers, in bf16.
    means = sum(sum(param.shape) + (param.ndim == 1) for param in Toy().parameters())
    means += sum(len(param) if param.ndim == 2 else 1 for param in Toy().parameters())
    moments = 2 * 2 * 2 * math.ceil(means / 3)
    sent = {steps: steps * 2 * packet + shares * moments for steps, shares in ((4, 3), (8, 4))}
    savings = {steps: steps * 4 / 3 * gradient_bytes / sent[steps] for steps in sent}
    with open(tmp_path / "metrics.csv") as file:
        rows = list(csv.DictReader(file))
    for steps, row in zip((4, 8), rows, strict=True):
        assert float(row["comm/sent_bytes"]) == float(row["comm/received_bytes"]) == sent[steps]
        assert float(row["comm/ddp_bytes"]) == pytest.approx(steps * 4 / 3 * gradient_bytes)
        assert float(row["comm/savings"]) == pytest.approx(savings[steps])
        assert min(float(row["comm/compress_seconds"]), float(row["comm/wait_seconds"])) > 0
    assert bar == {"comm/savings": pytest.approx(savings[8])}
    assert messages.count("DeMo takes over AdamW") == 1
    assert f"a saving of {4 / 3 * gradient_bytes / (2 * packet):.1f}x" in messages
    assert "8 steps, 3 workers" in printed
    assert f"{savings[8]:.1f}x" in printed
    assert f"payload ratio (bf16 gradient / one packet): {gradient_bytes / 2 / packet:.1f}x" in printed
    assert not any(messages or printed for *_, messages, printed in others)


def test_the_users_own_callback_is_the_only_one(ranks, tmp_path):
    _, bar, _, printed = ranks(2).run(report, tmp_path, own_callback=True)[0]
    assert (bar, printed) == ({}, "")


def fp16_scaling():
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256.0))]


def two_epochs(folder, resume, fp16):
    model = Toy()
    if fp16 and not resume:
        overflow_at(model, step=2, ranks=[1])
    trainer = fit(
        model,
        ckpt_path=folder / "0.ckpt" if resume else None,
        max_epochs=2,
        enable_checkpointing=True,
        callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1, auto_insert_metric_name=False)],
        plugins=fp16_scaling() if fp16 else None,
        gradient_clip_val=1.0,
    )
    scale = trainer.precision_plugin.scaler.get_scale() if fp16 else None
    return model.history, trainer.callback_metrics["comm/sent_bytes"], scale


@pytest.mark.parametrize("fp16", [False, True])
def test_resume_is_bit_exact(ranks, tmp_path, fp16):
    whole, whole_bytes, scales = zip(*ranks(2).run(two_epochs, tmp_path, False, fp16), strict=True)
    assert_in_step(whole)
    saved = torch.load(tmp_path / "0.ckpt", weights_only=True)
    assert sorted(saved["optimizer_states"][0]["demo"]["workers"]) == [0, 1]
    for resumed, resumed_bytes, scale in ranks(2).run(two_epochs, tmp_path, True, fp16):
        assert len(resumed) == 8
        assert identical(resumed[-1], whole[0][-1])
        assert resumed_bytes == whole_bytes[0]
        assert scale == scales[0] == scales[1] == (128 if fp16 else None)  # one rank's overflow halves them all


class TwoOptimizers(Toy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return adamw(self.net[0].parameters()), torch.optim.RMSprop(self.net[2].parameters(), lr=0.01)

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(loss_of(self.net, batch))
                optimizer.step()


class Branching(Toy):
    def training_step(self, batch):
        return loss_of(self.net, batch) if rank() else self.net[0](batch).square().mean()


class Tied(Toy):
    def __init__(self):
        super().__init__()
        self.net.extend([torch.nn.Linear(20, 20), torch.nn.Linear(20, 20)])
        self.net[4].weight = self.net[3].weight


class OwnDeMo(Toy):
    def configure_optimizers(self):
        return DeMo(self.parameters(), lr=0.01, topk=8)


class Thawing(Toy):
    def configure_optimizers(self):
        return adamw(self.net[2].parameters())

    def configure_callbacks(self):
        return Thaw()


class Thaw(BaseFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.net[0])

    def finetune_function(self, model, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(model.net[0], optimizer)


def history_of_class(cls):
    model = cls()
    fit(model, max_epochs=2, gradient_clip_val=1.0 if model.automatic_optimization else None)
    return model.history


@pytest.mark.parametrize("cls", [TwoOptimizers, Branching, Tied, OwnDeMo, Thawing])
def test_ranks_stay_equal_and_every_parameter_moves(ranks, cls):
    histories = ranks(2).run(history_of_class, cls)
    assert_in_step(histories)
    assert not any(torch.equal(*pair) for pair in zip(histories[0][0], histories[0][-1], strict=True))


def buffers_seen():
    model = Validating(norm=True)
    fit(model)
    return model.seen


def test_batch_norm_is_validated_with_rank_0s_statistics(ranks):
    first, second = ranks(2).run(buffers_seen)
    assert first[0].any()
    assert identical(first, second)


class Unmappable(Toy):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


class Stray(TwoOptimizers):
    def training_step(self, batch):
        self.manual_backward(loss_of(self.net, batch))
        torch.optim.SGD(self.parameters(), lr=0.1).step()


class Lopsided(Toy):
    def __init__(self):
        super().__init__()
        self.extra = torch.nn.Parameter(torch.zeros(2 + rank()))


def refuse(cls, message):
    with pytest.raises((TypeError, RuntimeError), match=message):
        fit(cls())


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (Unmappable, "cannot take over LBFGS"),
        (Stray, "SGD is about to step a model that lightning-demo trains"),
        (Lopsided, r"different models: extra is \[2\] torch.float32 on rank 0 but \[3\]"),
    ],
)
def test_refusal_reaches_every_rank(ranks, cls, message):
    ranks(2).run(refuse, cls, message)


class NoOptimizer(TwoOptimizers):
    def configure_optimizers(self):
        return None

    def training_step(self, batch):
        pass


def other_uses(folder):
    assert "comm/savings" not in fit(NoOptimizer()).callback_metrics
    assert fit(Toy(), barebones=True, enable_model_summary=None).global_step == 8

    model = Validating()
    trainer = fit(model)
    trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    trainer.save_checkpoint(folder / "whole.ckpt")  # after teardown
    trainer.validate(model, verbose=False)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model)
    assert trainer.global_step == 16
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert fit(Validating(), strategy="ddp", ckpt_path=folder / "whole.ckpt", max_epochs=2).global_step == 16
    torch.optim.SGD(model.parameters(), lr=0.1).step()  # the model is the user's again


def find_learning_rate(folder):
    model = Toy()
    trainer = pl.Trainer(strategy="demo", default_root_dir=folder, **quiet())
    pl.tuner.Tuner(trainer).lr_find(model, num_training=6, update_attr=False)
    model.history.clear()
    trainer.fit(model)
    return model.history


def test_learning_rate_finder(ranks, tmp_path):
    assert_in_step(ranks(2).run(find_learning_rate, tmp_path))


def test_other_uses_of_a_trainer(ranks, tmp_path):
    ranks(2).run(other_uses, tmp_path)


def topk_from_command_line(arguments):
    sys.argv = ["train.py"]
    cli = LightningCLI(Toy, args=["fit", *arguments], trainer_defaults=quiet(), save_config_callback=None)
    return engine_of(cli.trainer.optimizers[0]).rule.options.topk


@pytest.mark.parametrize(
    ("arguments", "topk"),
    [
        (["--trainer.strategy=demo"], None),
        (["--trainer.strategy=lightning_demo.DeMoStrategy", "--trainer.strategy.topk=4"], 4),
        (["--trainer.strategy=lightning_demo.MTDAOStrategy", "--trainer.strategy.topk=4"], 4),
        (['--trainer.strategy={"class_path": "lightning_demo.DeMoStrategy", "init_args": {"preset": "paper"}}'], 8),
    ],
)
def test_lightning_cli(ranks, arguments, topk):
    assert ranks(2).run(topk_from_command_line, arguments) == [topk, topk]
