"""Each private name of a framework that we rely on. When one moves, this says which."""

import ast
import functools
import inspect
import pkgutil
import signal
import types

import lightning
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator
from commands import ROOT
from fronts import forget_accelerate
from lightning.fabric import Fabric
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _global_optimizer_pre_hooks

import _lightning_demo_hook
from accelerate_plugin import hf_trainer, patches
from lightning_demo import DeMoStrategy, lightning_patches, torch_patches
from lightning_demo.distributed.topology import Topology
from lightning_demo.lightning_patches import TrainerPatches, evaluate_without_inference_mode, state_dicts
from lightning_demo.options.job import LAUNCH_VARIABLE, SWITCH_VARIABLE
from lightning_demo.options.trial import TRIAL_VARIABLE
from lightning_demo.replicas import replicas
from lightning_demo.versions import SUPPORTED
from lightning_demo.wrapping import wrap


def sgd():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)


def test_scheduler_marks():
    optimizer = sgd()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert vars(optimizer)["step"]._wrapped_by_lr_sched
    optimizer.step()
    assert optimizer._opt_called


def test_a_step_is_hooked_where_we_expect():
    class Plain(torch.optim.Optimizer):
        def step(self):
            pass

        def _patch_step_function(self):
            self._zero_grad_profile_name = "zero_grad"

    optimizer, calls = Plain([torch.zeros(1)], {}), []
    optimizer.register_step_post_hook(lambda *_: calls.append("script"))
    torch_patches.register_first_step_post_hook(optimizer, lambda *_: calls.append("ours"))
    optimizer.zero_grad()
    optimizer.step()
    assert not calls
    torch.optim.Optimizer.profile_hook_step(Plain.step)(optimizer)
    assert calls == ["ours", "script"]


def test_modules_private_attributes():
    model = torch.nn.Linear(1, 1)
    assert torch_patches.uncompiled(torch.compile(model, backend="eager")) is model
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["weight"])
    assert torch_patches.ignored_by_ddp(model) == ["weight"]
    model.compile(backend="eager")
    assert torch_patches.module_state(model).keys() == model.__getstate__().keys() < vars(model).keys()


@pytest.mark.skipif(not torch_patches.has_onednn(), reason="oneDNN is used only with AVX-512")
def test_onednn_multiplies_like_a_linear_layer():
    rows, weight = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(torch_patches.onednn_linear(rows, weight), rows @ weight.T)


def test_version_counters_and_buffers_that_are_not_saved():
    weight = torch.ones(2, requires_grad=True)
    loss = weight.square().sum()
    with torch_patches.unseen_by_autograd([weight]), torch.no_grad():
        weight += 1
    loss.backward()
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    model[0].register_buffer("cache", torch.ones(1), persistent=False)
    assert dict(torch_patches.persistent_buffers(model)).keys() == dict(model.named_buffers()).keys() - {"0.cache"}


def test_a_subclass_that_calls_its_parents_step_runs_the_hooks_twice():
    class Child(torch.optim.SGD):
        def step(self):
            super().step()

    sgd()  # the first instance of a class hooks its step
    optimizer, nested = Child([torch.zeros(1)]), []
    optimizer.register_step_post_hook(lambda each, *_: nested.append(torch_patches.is_nested_step(each)))
    optimizer.step()
    assert torch_patches.runs_step_hooks(optimizer)
    assert nested == [True, False]


def shard_and_reducer():
    from torch.distributed._tensor import Shard, distribute_tensor, init_device_mesh

    dtensor = distribute_tensor(torch.arange(4.0), init_device_mesh("cpu", (2,)), [Shard(0)])
    assert torch_patches.is_dtensor(dtensor)
    assert torch.equal(torch_patches.shard_of(dtensor), dtensor.to_local())
    ddp = DistributedDataParallel(torch.nn.Linear(1, 1))
    assert {"reducer", "require_backward_grad_sync", "require_forward_param_sync"} <= vars(ddp).keys()


def test_a_dtensors_shard_and_ddps_reducer(ranks):
    ranks(2).run(shard_and_reducer)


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
    trainer_patches, calls = TrainerPatches(trainer), []
    trainer_patches.around_end_of_batch(lambda _: calls.append("batch"))
    trainer_patches.around_end_of_epoch(lambda _: calls.append("epoch"))
    trainer_patches.on_sigterm(lambda: calls.append("SIGTERM"))
    trainer_patches.on_requeue_signal(lambda: None)
    trainer._signal_connector.register_signal_handlers()
    signal.raise_signal(signal.SIGTERM)
    trainer._signal_connector.teardown()
    assert calls == ["SIGTERM"]
    assert not trainer.received_sigterm
    for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop):
        assert "self.on_advance_end(" in inspect.getsource(type(loop).run)
    with pytest.raises(SystemExit) as caught:
        trainer_patches.exit_as_on_sigterm()
    assert type(caught.value) is package.utilities.exceptions.SIGTERMException
    assert trainer.received_sigterm


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning])
def test_lightning_progress_and_memory_of_saves(package):
    trainer = package.Trainer(accelerator="cpu", logger=False)
    counters = lightning_patches.progress_before_batch(trainer)["counters"]
    assert {"epoch_progress", "epoch_loop.batch_progress", "epoch_loop.scheduler_progress"} <= counters.keys()
    assert "epoch_loop.automatic_optimization.optim_progress" in counters
    assert "self.on_run_start(" in inspect.getsource(type(trainer.fit_loop.epoch_loop).run)
    assert lightning_patches.training_fetcher(trainer) is None
    memory = lightning_patches.memory_of_saves(trainer.checkpoint_callback)
    assert {"dirpath", "_last_global_step_saved", "_last_checkpoint_saved"} <= memory.keys()


def test_lightning_loops_inference_mode():
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    assert trainer.test_loop.inference_mode is True
    evaluate_without_inference_mode(trainer)
    assert trainer.test_loop.inference_mode is False


def test_fabric_attributes():
    stock = Fabric(accelerator="cpu", strategy="ddp").strategy
    assert {"_precision", "_backward_sync_control", "_start_method"} <= vars(stock).keys()
    assert state_dicts(stock, {"model": torch.nn.Linear(1, 1)}, None)["model"].keys() == {"weight", "bias"}
    assert Fabric(accelerator="cpu", strategy=DeMoStrategy(topk=5)).strategy._options.topk == 5


def test_accelerate_attributes():
    forget_accelerate()
    accelerator, optimizer = Accelerator(cpu=True), sgd()
    assert not patches.has_prepared(accelerator)
    model, _ = accelerator.prepare(torch.nn.Linear(1, 1), optimizer)
    assert patches.has_prepared(accelerator)
    assert patches.prepared_optimizers(accelerator) == [optimizer]
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1))
    assert patches.prepared_schedulers(accelerator) == [scheduler]
    accelerator.register_for_checkpointing(model)
    loader = accelerator.prepare(torch.utils.data.DataLoader([0]))
    assert patches.prepared_besides(accelerator) == ([scheduler, model], [loader])
    assert model._is_accelerate_prepared
    forget_accelerate()


@pytest.mark.parametrize(
    ("owner", "name"), [(owner, name) for owner in patches.WRAPPED for name in patches.WRAPPED[owner]]
)
def test_wrapped_functions_have_the_parameters_that_their_wrappers_pass(owner, name):
    expected = patches.WRAPPED[owner][name].split()
    parameters = list(inspect.signature(getattr(pkgutil.resolve_name(owner), name)).parameters)
    assert parameters[: len(expected)] == expected


def test_a_function_that_is_not_listed_cannot_be_wrapped():
    with pytest.raises(KeyError, match="reduce"):
        patches.wrap(Accelerator, reduce=print)


def test_a_missing_hook_names_the_versions_that_work():
    module = types.SimpleNamespace(Trainer=type("Trainer", (), {"__module__": "transformers.trainer"}))
    oldest, newest = SUPPORTED["transformers"]
    with pytest.raises(
        RuntimeError, match=f"Trainer._save_optimizer_and_scheduler.*Versions {oldest} to {newest} work"
    ):
        hf_trainer.extend_trainer(module)


def test_the_oldest_versions_named_are_the_ones_admitted():
    project = (ROOT / "pyproject.toml").read_text()
    for package, (oldest, _) in SUPPORTED.items():
        assert f'"{package.replace("_", "-")}>={oldest}' in project


def test_the_hook_reads_the_launchers_variable():
    assert _lightning_demo_hook._LAUNCH_VARIABLE == LAUNCH_VARIABLE
    assert _lightning_demo_hook._SWITCH_VARIABLE == SWITCH_VARIABLE
    assert _lightning_demo_hook._TRIAL_VARIABLE == TRIAL_VARIABLE


def private_touches(tree, ours):
    """The lines that patch an object, or name something private that we do not define."""
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute):
            names = [node.attr]
            if node.attr == "__class__" and isinstance(node.ctx, ast.Store):
                yield node.lineno
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            names = [node.args[1].value] if isinstance(node.args[1], ast.Constant) else []
        elif isinstance(node, ast.ImportFrom):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        yield from (node.lineno for name in names if name[0] == "_" and name[-2:] != "__" and name not in ours)


def test_patches_and_private_names_stand_in_one_file_for_each_framework():
    paths = [path for package in ("lightning_demo", "accelerate_plugin") for path in (ROOT / package).rglob("*.py")]
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in paths}
    ours = {"_replace", "_asdict"}  # of a named tuple
    for node in (node for tree in trees.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            ours.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            ours.add(node.attr)
    touching = {str(path.relative_to(ROOT)) for path, tree in trees.items() if any(private_touches(tree, ours))}
    assert touching == {
        "lightning_demo/compare/patches.py",
        "lightning_demo/torch_patches.py",
        "lightning_demo/lightning_patches.py",
        "lightning_demo/ddp_patches.py",
        "accelerate_plugin/patches.py",
    }


@pytest.mark.parametrize(
    ("patch", "owner", "name"),
    [
        (torch_patches.calling_before_zero_grad, torch.optim.Optimizer, "zero_grad"),
        (torch_patches.calling_before_zero_grad, torch.nn.Module, "zero_grad"),
        (torch_patches.calling_around_collectives, torch.distributed.ProcessGroup, "allreduce"),
    ],
)
def test_a_patch_comes_off_with_its_last_listener(patch, owner, name):
    original = vars(owner)[name]
    with patch(print):
        with patch(repr):
            pass
        assert vars(owner)[name] is not original
    assert vars(owner)[name] is original


def test_wrappers_come_off_in_any_order_and_spare_another_librarys():
    class Parent:
        @classmethod
        def name(cls):
            return cls.__name__

        def word(self):
            return "a"

    stock, child = dict(vars(Parent)), type("Child", (Parent,), {})()
    for name, result in ("name", "Child"), ("word", "a"):
        first, second = (wrap(Parent, name, lambda original, self, end=end: original(self) + end) for end in "12")
        assert getattr(child, name)() == result + "12"
        first.close()
        assert getattr(child, name)() == result + "2"
        second.close()
    assert vars(Parent) == stock
    with wrap(Parent, "word", lambda original, self: "ours"):
        ours = Parent.word
        Parent.word = functools.wraps(ours)(lambda self: ours(self) + "!")
    assert child.word() == "a!"


def test_the_guard_on_all_optimizers_comes_off_with_the_last_model(monkeypatch):
    monkeypatch.setattr(replicas, "_replicas", {})
    monkeypatch.setattr(replicas, "_guard", [])
    before, models = len(_global_optimizer_pre_hooks), [torch.nn.Linear(1, 1) for _ in range(2)]
    for model in models:
        replicas.replicate(model, Topology.of_group(), model.parameters)
    for model in models:
        assert len(_global_optimizer_pre_hooks) == before + 1
        replicas.release(model)
    assert len(_global_optimizer_pre_hooks) == before
