"""What ordinary Lightning scripts do, under both methods."""

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from fronts import METHODS, strategy, trainer
from lightning_toys import GAN, Everything, Toy, Validating
from ranks import identical, rank, snapshot
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.checkpoint import checkpoint
from toys import adamw, loader, loss_of

both = pytest.mark.parametrize("method", METHODS)


class Recomputing(Toy):
    def training_step(self, batch):
        return loss_of(lambda inputs: checkpoint(self.net, inputs, use_reentrant=False), batch)


class Measuring(Validating):
    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch):
        self.mean.update(float(rank()))
        self.log("metric", self.mean, on_step=False, on_epoch=True)
        self.log("synced", float(rank()), sync_dist=True, on_step=True)
        return super().training_step(batch)

    def on_train_end(self):
        assert self.trainer.callback_metrics["metric"] == self.trainer.callback_metrics["synced"] == 0.5


def train(method, script):
    model = {"gan": GAN, "recomputing": Recomputing, "measuring": Measuring}.get(script, Toy)()
    start, options, arguments = snapshot(model.parameters()), {}, {}
    if script == "accumulation":
        arguments = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}
    elif script == "ddp arguments":
        options = {"find_unused_parameters": True, "static_graph": True, "gradient_as_bucket_view": True}
    host = trainer(method, options, max_epochs=2, **arguments)
    host.fit(torch.compile(model, backend="eager") if script == "compiled" else model)
    assert not any(torch.equal(old, new) for old, new in zip(start, model.parameters(), strict=True) if old.ndim > 1)
    return snapshot(model.state_dict().values())


@pytest.mark.each_value_once
@both
@pytest.mark.parametrize("script", ["gan", "accumulation"])
def test_script_trains_one_model(ranks, method, script):
    assert identical(*ranks(2).run(train, method, script))


@pytest.mark.each_value_once
@both
@pytest.mark.parametrize("script", ["recomputing", "measuring", "compiled", "ddp arguments"])
def test_script_trains_as_the_plain_one_does(ranks, method, script):
    assert identical(*ranks(2).run(train, method, script), ranks(2).run(train, method, "plain")[0])


class Cycling(Toy):
    def configure_optimizers(self):
        optimizer = adamw(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def monitored_rates(method, folder):
    monitor = pl.callbacks.LearningRateMonitor(log_momentum=True)
    trainer(method, callbacks=[monitor], logger=pl.loggers.CSVLogger(folder), log_every_n_steps=1).fit(Cycling())
    return list(monitor.lrs.values()), list(monitor.last_momentum_values.values())


def test_one_cycle_and_its_monitor_run_as_under_ddp(ranks, tmp_path):
    ddp, demo, mtdao = (ranks(2).run(monitored_rates, method, tmp_path)[0] for method in ("ddp", *METHODS))
    assert len(ddp[0][0]) == 8
    assert ddp == demo == mtdao


def use_in_every_way(method, folder):
    model = Everything()
    model.train_dataloader = lambda: loader(7)  # so that each fit ends in mid-period
    for use in ("validate", "test", "predict"):
        assert len(getattr(trainer(method), use)(model, loader(1))) == 1
    host, start = trainer(method, default_root_dir=folder), snapshot(model.parameters())
    assert pl.tuner.Tuner(host).lr_find(model, num_training=6, update_attr=False).results["loss"]
    assert identical(start, snapshot(model.parameters()))
    host.fit(model)
    first, host.fit_loop.max_epochs = snapshot(model.parameters()), 2
    host.test(model, loader(1), verbose=False)
    host.fit(model)
    assert host.global_step == 14
    assert not identical(first, snapshot(model.parameters()))
    return first + snapshot(model.parameters())


@both
def test_evaluation_alone_the_rate_finder_and_two_fits(ranks, tmp_path, method):
    assert identical(*ranks(2).run(use_in_every_way, method, tmp_path))


def refuse(method, name):
    model = Toy()
    if name == "LBFGS":
        model.configure_optimizers = lambda: torch.optim.LBFGS(model.parameters())
    else:
        model.configure_optimizers = lambda: ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    with pytest.raises(TypeError, match=f"cannot take over {name}"):
        trainer(method).fit(model)


@both
@pytest.mark.parametrize("name", ["LBFGS", "ZeroRedundancyOptimizer"])
def test_optimizer_is_refused_by_name(ranks, method, name):
    ranks(2).run(refuse, method, name)


@both
def test_comm_hook_is_refused_by_name(method):
    with pytest.raises(TypeError, match="replaces the all-reduce that ddp_comm_hook would change"):
        strategy(method, ddp_comm_hook=print)
