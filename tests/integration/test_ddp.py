"""Scripts that use DistributedDataParallel themselves."""

import copy
import re
import sys
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from commands import EXAMPLES, python, run_together
from fronts import METHODS, OverflowsOnce, become_nodes, options_of, trainer
from lightning_toys import Toy
from marks import mostly_slow
from ranks import free_port, identical, rank, snapshot
from torch.distributed import barrier, destroy_process_group
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from toys import adamw, loader, loss_of, network, noise, own_batches, plain_loop, schedule

from lightning_demo import ddp


@contextmanager
def enabled(method, **options):
    ddp.enable(method, **options_of(method, options))
    try:
        yield
    finally:
        ddp.disable()


@dataclass
class PlainOrFabric(OverflowsOnce):
    def _with_ddp(self):
        with enabled(self.method, **self.options):
            self.net = self.model()
            self.stepper, model = self.optimizer(self.net), DistributedDataParallel(self.net)
            scaler = self.scaler or torch.amp.GradScaler("cpu", enabled=False)
            for step, batch in enumerate(self.batches()):
                self.stepper.zero_grad()
                with torch.autocast("cpu", torch.float16, enabled=self.fp16):
                    loss = self._loss(model, batch, step)
                scaler.scale(loss).backward()
                scaler.step(self.stepper)
                scaler.update()
                self._stepped(step, None)
            barrier()

    def after_step(self, step):
        self.evaluated.append(self.scaler and self.scaler.get_scale())


def as_plain_and_as_fabric(method, per_node, **settings):
    become_nodes(per_node)
    return [PlainOrFabric(front, method, **settings)() for front in ("ddp", "fabric")]


@pytest.mark.each_value_once
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("settings", [{"norm": True}, {"fp16": True}], ids=["BatchNorm", "overflow"])
def test_it_trains_as_fabric_does(ranks, method, settings):
    results = ranks(2).run(as_plain_and_as_fabric, method, 2, **settings)
    for plain, fabric in results:
        assert plain["losses"] == fabric["losses"]
        assert plain["evaluated"] == fabric["evaluated"]  # the loss scales
        assert identical(plain["final"], fabric["final"], results[0][0]["final"])
    assert results[1][0]["evaluated"][-1] == (128 if "fp16" in settings else None)


def accumulate_and_clip(per_node=2, skip=()):
    become_nodes(per_node)
    with enabled("demo"):
        model = DistributedDataParallel(network(seed=rank()), gradient_as_bucket_view=True)
        optimizer = adamw(model.parameters())
        scheduler, step_of_optimizer = schedule(optimizer), optimizer.step
        for step, batches in enumerate(own_batches().split(2)):
            optimizer.zero_grad()
            for number, batch in enumerate(batches):
                with nullcontext() if number else model.no_sync():
                    (loss_of(model, batch) / 2).backward()
            gradient = snapshot([next(model.parameters()).grad])
            if (step, rank()) in skip:
                optimizer.zero_grad()
            else:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                step_of_optimizer()
            scheduler.step()
        assert dist.get_world_size(model.process_group) == dist.get_world_size()
    return snapshot(model.parameters()), gradient


def test_accumulation_clipping_and_a_skipped_step_as_with_the_plain_optimizer(ranks):
    results = ranks(2).run(accumulate_and_clip, skip=[(2, 1)])
    expected = ranks(2).run(plain_loop, accumulate=2, clip=0.05, skip=[(2, 1)])[0]
    assert identical(expected, *(weights for weights, _ in results))


def test_gradients_are_averaged_within_a_node_only(ranks):
    weights, gradients = zip(*ranks(4).run(accumulate_and_clip), strict=True)
    assert identical(*weights)
    assert identical(*gradients[:2])
    assert identical(*gradients[2:])
    assert not identical(gradients[0], gradients[2])


class PassesOn(torch.optim.Optimizer):
    """Like many a Lookahead, it runs torch's step hooks but never calls ``Optimizer.__init__``."""

    def __init__(self, inner):
        self.inner = inner
        self.__setstate__({"param_groups": inner.param_groups, "state": {}, "defaults": inner.defaults})

    def step(self):
        self.inner.step()


def train_through(wrap):
    with enabled("demo"):
        model = DistributedDataParallel(network())
        optimizer = wrap(adamw(model.parameters()))
        for batch in own_batches(2):
            loss_of(model, batch).backward()
            optimizer.step()
    return snapshot(model.parameters())


def with_and_without_a_wrapper():
    return identical(train_through(PassesOn), train_through(lambda optimizer: optimizer))


def test_a_wrapper_that_torch_never_sees_being_built(ranks):
    assert all(ranks(2).run(with_and_without_a_wrapper))


class Trained(NamedTuple):
    weights: list
    steps: int
    warnings: list


def train(method, path, saves, kind, resumes=""):
    """Ten steps, with a save after the sixth. ``resumes`` says when a run that starts from there loads it."""
    path = path / f"{rank() if saves == 'each rank' else 0}.pt"
    with enabled(method), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        net = network()
        optimizer = kind(net.parameters(), lr=0.01)
        parts = {"optimizer": optimizer, "net": net, "scheduler": schedule(optimizer)}

        def load():
            for name, state in torch.load(path, weights_only=True).items():
                parts[name].load_state_dict(state)

        if resumes == "before wrapping":
            load()
            optimizer.load_state_dict(optimizer.state_dict())
        model = DistributedDataParallel(net)
        if resumes == "after wrapping":
            load()
        for step, batch in list(enumerate(own_batches(10)))[6 if resumes else 0 :]:
            optimizer.zero_grad()
            optimizer.step(lambda batch=batch: loss_of(model, batch).backward())
            parts["scheduler"].step()
            if step == 5 and (rank() == 0 or saves == "each rank"):
                torch.save({name: part.state_dict() for name, part in parts.items()}, path)
            if step == 5 and saves == "rank 0, then a barrier":
                barrier()
    barrier()
    return Trained(snapshot(net.parameters()), optimizer.state_dict()["demo"]["step"], [str(w.message) for w in warned])


@pytest.mark.each_value_once
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("saves", "kind", "resumes"),
    [
        ("rank 0, then a barrier", torch.optim.AdamW, "before wrapping"),
        ("rank 0, then a barrier", torch.optim.RMSprop, "after wrapping"),
        ("each rank", torch.optim.AdamW, "after wrapping"),
    ],
)
def test_resuming_is_exact_if_the_others_wait_or_save(ranks, tmp_path, method, saves, kind, resumes):
    whole, resumed = (ranks(2).run(train, method, tmp_path, saves, kind, when) for when in ("", resumes))
    assert identical(*(each.weights for each in whole + resumed))
    assert not any(each.warnings for each in whole + resumed)


@pytest.mark.parametrize("method", METHODS)
def test_rank_0_saves_while_the_others_go_on(ranks, tmp_path, method):
    ranks(2).run(train, method, tmp_path, "rank 0", torch.optim.AdamW)
    saved, resumed = network(), network()
    saved.load_state_dict(torch.load(tmp_path / "0.pt", weights_only=True)["net"])
    first, second = ranks(2).run(train, method, tmp_path, "rank 0", torch.optim.AdamW, "after wrapping")
    assert identical(first.weights, second.weights)
    assert first.steps == second.steps == 10
    assert any("checkpoint is partial" in each for each in second.warnings)
    resumed.load_state_dict(dict(zip(resumed.state_dict(), first.weights, strict=True)))
    held_out = noise(1000, 20, seed=9)
    assert loss_of(resumed, held_out) < loss_of(saved, held_out) < loss_of(network(), held_out)


def export_at_the_end(ending):
    """Rank r only trains row r, for fewer steps than a period."""
    ddp.enable("mtdao", sync_every=16)
    dist.init_process_group("gloo")
    net = torch.nn.Embedding.from_pretrained(torch.zeros(2, 8), freeze=False)
    model, optimizer = DistributedDataParallel(net), adamw(net.parameters())
    for _ in range(3):
        (model(torch.tensor([rank()])) - 1).square().mean().backward()
        optimizer.step()
    is_first = rank() == 0
    if ending == "destroys first":
        destroy_process_group()
    if is_first:
        print("rows", *net.state_dict()["weight"].mean(1).tolist(), optimizer.state_dict()["demo"]["partial"])
    if ending == "destroys last":
        destroy_process_group()


@pytest.mark.parametrize("ending", mostly_slow(["destroys first", "destroys last", "only exits"], every=2))
def test_rank_0s_last_save_has_every_ranks_work(processes, ending):
    first, second = processes.run(export_at_the_end, ending).values()
    assert (first.status, second.status) == (0, 0), first.output + second.output
    own_row, other_row, is_partial = re.search(r"rows (\S+) (\S+) (\w+)", first.output).groups()
    assert float(other_row) == pytest.approx(float(own_row)) != 0
    assert is_partial == str(ending == "destroys first")
    assert (first.output + second.output).count("3 steps, 2 workers") == 1


def patched():
    owners = DistributedDataParallel, torch.optim.Optimizer, torch.amp.GradScaler, torch.autograd, dist
    return [dict(vars(owner)) for owner in owners], barrier


def refuse_and_clean_up():
    before, own_group = patched(), dist.new_subgroups(1)[0]
    net = network(norm=True)
    optimizer = adamw(net.parameters())
    with enabled("mtdao"):
        with pytest.raises(ValueError, match="all 2 ranks, but this DistributedDataParallel spans 1"):
            DistributedDataParallel(net, process_group=own_group)
        model = DistributedDataParallel(net)
        with pytest.raises(TypeError, match="communication hook"):
            model.register_comm_hook(None, fp16_compress_hook)
        with pytest.raises(RuntimeError, match="cannot join uneven inputs"):
            model.join()
        loss_of(model, own_batches()[0]).backward()
        optimizer.step()
        assert type(model) is DistributedDataParallel
        assert type(optimizer).__name__ == "MTDAO"  # although it is older than the call to enable()
        assert identical(copy.deepcopy(model).parameters(), model.parameters())
        assert patched()[1] is not before[1]
    for earlier, now in zip(before[0], patched()[0], strict=True):
        assert all(now[name] is value for name, value in earlier.items() if name != "zero_grad")
    assert barrier is before[1]
    assert not net._forward_pre_hooks


def test_what_is_refused_and_what_is_left_behind(ranks):
    ranks(2).run(refuse_and_clean_up)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"method": "dmeo"}, "Did you mean 'demo'"), ({"top_k": 3}, "Did you mean 'topk'"), ({"shard": True}, "Fabric")],
)
def test_bad_options(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ddp.enable(**arguments)


def test_training_without_the_method_is_reported_at_the_first_step(capsys):
    with enabled("demo"):
        optimizer = adamw(network().parameters())
        optimizer.step()
        assert "enable() was called, but AdamW is taking steps without the method" in capsys.readouterr().err
        optimizer.step()
    assert not capsys.readouterr().err


def test_a_variable_that_is_set_too_late_is_reported(warm_python):
    output = python("import os; os.environ['LIGHTNING_DEMO'] = 'demo'", executable=warm_python)
    assert "LIGHTNING_DEMO=demo had no effect" in output


def wrap_under_a_trainers_own_strategy():
    with enabled("demo"), pytest.raises(TypeError, match="Pass strategy='demo' instead"):
        trainer("ddp").fit(Toy(), loader())


def test_a_trainer_that_keeps_its_ddp_is_refused(ranks):
    ranks(2).run(wrap_under_a_trainers_own_strategy)


@pytest.mark.slow
def test_example_with_the_environment_variable(warm_python):
    """Rank 0 is a fresh interpreter, as the start-up hook acts when torch is imported. Rank 1 says the same in code."""
    in_code = "import lightning_demo, train_ddp; lightning_demo.ddp.enable(); train_ddp.main()"
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    first = "env", "RANK=0", "LIGHTNING_DEMO=demo", sys.executable, "train_ddp.py", "--steps=25"
    second = "env", "RANK=1", warm_python, "-c", in_code, "--steps=25"
    (status, output), (other_status, other_output) = run_together(first, second, cwd=EXAMPLES, env=job)
    assert (status, other_status) == (0, 0), output + other_output
    assert "DeMo" not in other_output
    assert float(re.search(r"validation loss: (\S+)", output)[1]) < 3.3  # letter frequencies alone give 3.35
    assert output.count("DeMo takes over AdamW") == output.count("25 steps, 2 workers") == 1
