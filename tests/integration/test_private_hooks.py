"""Each private name of a framework that we rely on. When one moves, this says which."""

import inspect
import signal
import types

import lightning
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from commands import ROOT
from fronts import forget_accelerate
from lightning.fabric import Fabric

from accelerate_plugin import hf_trainer, private
from lightning_demo import DeMoStrategy, torch_patches
from lightning_demo.strategies.patches import TrainerPatches, evaluate_without_inference_mode, state_dicts
from lightning_demo.versions import SUPPORTED


def sgd():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)


def test_scheduler_marks():
    optimizer = sgd()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert vars(optimizer)["step"]._wrapped_by_lr_sched
    optimizer.step()
    assert optimizer._opt_called
    assert callable(optimizer._patch_step_function)


def test_scaler_calls_an_optimizer_that_supports_it():
    optimizer, scaler, seen = sgd(), torch.amp.GradScaler("cpu", 4.0), []
    optimizer._step_supports_amp_scaling = True
    optimizer.step = lambda: seen.append((bool(optimizer.found_inf), float(optimizer.grad_scale)))
    scaler.scale(optimizer.param_groups[0]["params"][0].sum() * torch.inf).backward()
    scaler.step(optimizer)
    assert seen == [(True, 4.0)]


def test_back_off_is_what_an_overflow_does():
    scalers = [torch.amp.GradScaler("cpu", 4.0) for _ in range(2)]
    for scaler, last in zip(scalers, (torch.inf, 1), strict=True):
        for factor in (1, last):
            optimizer = sgd()
            scaler.scale(optimizer.param_groups[0]["params"][0].sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    torch_patches.back_off(scalers[1], 4.0)
    assert scalers[0].state_dict() == scalers[1].state_dict()


def count_collectives():
    before = torch_patches.collectives_begun()
    dist.all_reduce(torch.zeros(1))
    dist.barrier()
    return torch_patches.collectives_begun() - before, torch_patches.default_store().add("count", 0)


def test_default_store_and_count_of_collectives(ranks):
    assert ranks(2).run(count_collectives) == [(2, 0)] * 2


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning])
def test_lightning_loops_and_signal_handlers(package):
    trainer = package.Trainer(accelerator="cpu", logger=False)
    patches, calls = TrainerPatches(trainer), []
    patches.around_end_of_batch(lambda _: calls.append("batch"))
    patches.around_end_of_epoch(lambda _: calls.append("epoch"))
    patches.on_sigterm(lambda: calls.append("SIGTERM"))
    patches.on_requeue_signal(lambda: None)
    trainer._signal_connector.register_signal_handlers()
    signal.raise_signal(signal.SIGTERM)
    trainer._signal_connector.teardown()
    assert calls == ["SIGTERM"]
    assert not trainer.received_sigterm
    for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop):
        assert "self.on_advance_end(" in inspect.getsource(type(loop).run)
    with pytest.raises(SystemExit) as caught:
        patches.exit_as_on_sigterm()
    assert type(caught.value) is package.utilities.exceptions.SIGTERMException
    assert trainer.received_sigterm


def test_lightning_loops_inference_mode():
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    assert trainer.test_loop.inference_mode is True
    evaluate_without_inference_mode(trainer)
    assert trainer.test_loop.inference_mode is False


def test_fabric_attributes():
    stock = Fabric(accelerator="cpu", strategy="ddp").strategy
    assert {"_precision", "_backward_sync_control"} <= vars(stock).keys()
    assert state_dicts(stock, {"model": torch.nn.Linear(1, 1)}, None)["model"].keys() == {"weight", "bias"}
    assert Fabric(accelerator="cpu", strategy=DeMoStrategy(topk=5)).strategy._arguments.options.topk == 5


def test_accelerate_attributes():
    forget_accelerate()
    accelerator, optimizer = Accelerator(cpu=True), sgd()
    assert not private.has_prepared(accelerator)
    model, _ = accelerator.prepare(torch.nn.Linear(1, 1), optimizer)
    assert private.has_prepared(accelerator)
    assert private.prepared_optimizers(accelerator) == [optimizer]
    assert model._is_accelerate_prepared
    assert private.uncompiled(torch.compile(model, backend="eager")) is model
    forget_accelerate()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        (private.TRAINER_SAVE, "output_dir"),
        (private.TRAINER_LOAD, "checkpoint"),
        (private.TRAINER_MOVE, "model device"),
    ],
)
def test_trainer_methods(name, arguments):
    assert list(inspect.signature(getattr(transformers.Trainer, name)).parameters) == ["self", *arguments.split()]


def test_a_missing_hook_names_the_versions_that_work():
    module = types.SimpleNamespace(Trainer=type("Trainer", (), {"__module__": "transformers.trainer"}))
    oldest, newest = SUPPORTED["transformers"]
    with pytest.raises(RuntimeError, match=f"Trainer.{private.TRAINER_SAVE}.*Versions {oldest} to {newest} work"):
        hf_trainer.extend_trainer(module)


def test_the_oldest_versions_named_are_the_ones_admitted():
    project = (ROOT / "pyproject.toml").read_text()
    for package, (oldest, _) in SUPPORTED.items():
        assert f'"{package.replace("_", "-")}>={oldest}' in project
