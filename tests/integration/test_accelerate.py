"""DeMoPlugin on ranks that are already connected. test_launch_accelerate.py has the launcher and the YAML."""

import contextlib
import copy
import io
import os
import pickle

import pytest
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.local_sgd import LocalSGD
from accelerate.tracking import GeneralTracker
from accelerate.utils import DDPCommunicationHookType, ProjectConfiguration
from fronts import forget_accelerate
from lightning_toys import Toy, fit
from marks import mostly_slow
from ranks import collectives, identical, rank, snapshot
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from toys import adamw, loss_of, network, overflow_at, own_batches, plain_loop, schedule

from accelerate_plugin import DeMoPlugin


def stock(**arguments):
    forget_accelerate()
    return Accelerator(cpu=True, split_batches=False, **arguments)


def with_demo(options=None, **arguments):
    return DeMoPlugin(**options or {}).attach(stock(step_scheduler_with_optimizer=False, **arguments))


def prepare(accelerator, separately=False):
    model = network(seed=rank())
    optimizer = adamw(model.parameters())
    items = model, optimizer, schedule(optimizer)
    return [accelerator.prepare(item) for item in items] if separately else accelerator.prepare(*items)


def train(accelerator, model, optimizer, scheduler, batches, clip=None):
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            if clip and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            if accelerator.sync_gradients:
                scheduler.step()
            optimizer.zero_grad()
    return snapshot(model.parameters())


def train_from_scratch(options=None, separately=False, accumulate=1, clip=None, **arguments):
    accelerator = with_demo(options, gradient_accumulation_steps=accumulate, **arguments)
    prepared = prepare(accelerator, separately)
    with collectives() as names:
        weights = train(accelerator, *prepared, own_batches(), clip)
    packets = [name for name in names if name not in ("send", "recv")]  # those carry the shared statistics
    assert packets == ["all_gather"] * (8 // accumulate if accelerator.num_processes > 1 else 0)
    return weights


@pytest.mark.each_value_once
@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("separately", [False, True])
def test_accelerate_is_the_plain_optimizer(ranks, workers, separately):
    ours = ranks(workers).run(train_from_scratch, {"topk": 16}, separately)
    assert identical(*ours, ranks(workers).run(plain_loop, topk=16)[0])


def test_accumulation_and_clipping(ranks):
    ours = ranks(2).run(train_from_scratch, accumulate=2, clip=0.1)
    assert identical(*ours, ranks(2).run(plain_loop, accumulate=2, clip=0.1)[0])


def test_bf16(ranks):
    ours = ranks(2).run(train_from_scratch, {"topk": 64}, mixed_precision="bf16")  # no new plan, with its exchange
    assert identical(*ours)
    assert not identical(ours[0], ranks(2).run(train_from_scratch, {"topk": 64})[0])


class Recorder(GeneralTracker):
    name, requires_logging_directory, tracker = "recorder", False, None

    def __init__(self):
        self.records = []

    def log(self, values, step=None):
        self.records.append((step, values))

    def store_init_configuration(self, values):
        pass

    def finish(self):
        pass


def log_and_end(log_at):
    recorder, printed = Recorder(), io.StringIO()
    accelerator = with_demo(log_with=recorder)
    accelerator.init_trackers("test")
    with contextlib.redirect_stdout(printed):
        prepared = prepare(accelerator)
        for step, batch in enumerate(own_batches(), start=1):
            weights = train(accelerator, *prepared, [batch])
            if step in log_at:
                accelerator.log({"loss": 1.0}, step=step)
        accelerator.state.destroy_process_group = lambda: None  # the other tests still need it
        accelerator.end_training()
    return recorder.records, printed.getvalue(), weights


def lightning_run():
    model = Toy()
    trainer = fit(model)
    return model.history[-1], {name: value.item() for name, value in trainer.callback_metrics.items()}


def test_both_front_ends_reach_the_same_weights_and_log_the_same_figures(ranks):
    expected_weights, expected = ranks(2).run(lightning_run)[0]
    (records, printed, weights), (silent_records, silent, _) = ranks(2).run(log_and_end, log_at=(4, 8))
    assert identical(weights, expected_weights)
    assert [step for step, _ in records] == [4, 8]
    assert records[-1][1].keys() == {"loss", *expected}
    for name in ("comm/sent_bytes", "comm/received_bytes", "comm/ddp_bytes", "comm/savings"):
        assert records[-1][1][name] == pytest.approx(expected[name])
    assert printed.count("DeMo takes over AdamW") == printed.count("8 steps, 2 workers") == 1
    assert (silent_records, silent) == ([], "")


def test_trackers_get_the_totals_from_a_script_that_never_logs(ranks):
    ((step, values),) = ranks(2).run(log_and_end, log_at=())[0][0]
    assert step == 8
    assert values["comm/savings"] == pytest.approx(ranks(2).run(lightning_run)[0][1]["comm/savings"])


def overflow(on_ranks, clip):
    accelerator = DeMoPlugin().attach(stock())
    # Accelerate only builds a scaler on a GPU.
    accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", 256.0), False
    model, optimizer, scheduler = prepare(accelerator)
    overflow_at(model, step=2, ranks=on_ranks)
    skipped = []
    for batch in own_batches(5):
        accelerator.backward(loss_of(model, batch))
        if clip:
            accelerator.scaler.unscale_(optimizer.optimizer)
            accelerator.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        skipped.append(accelerator.optimizer_step_was_skipped)
    return snapshot(model.parameters()), (skipped, accelerator.scaler.get_scale(), scheduler.scheduler.last_epoch)


@pytest.mark.parametrize("on_ranks", [[1], [0, 1]])
@pytest.mark.parametrize("clip", [None, 0.1])
def test_fp16_overflow_keeps_weights_scales_and_schedulers_in_step(ranks, on_ranks, clip):
    weights, states = zip(*ranks(2).run(overflow, on_ranks, clip), strict=True)
    assert identical(*weights)
    assert all(weight.isfinite().all() for weight in weights[0])
    is_skipped = len(on_ranks) == 2
    assert states == (([False, False, is_skipped, False, False], 128, 2 * (5 - is_skipped)),) * 2


def use_the_wrapper():
    accelerator, plain = with_demo(), network(seed=rank(), norm=True)
    model = accelerator.prepare(plain)
    assert isinstance(model, DistributedDataParallel)
    assert model.module is plain is accelerator.unwrap_model(model)
    assert accelerator.prepare(model) is model
    assert list(model.state_dict()) == [f"module.{key}" for key in plain.state_dict()]
    assert list(accelerator.get_state_dict(model)) == list(plain.state_dict())
    assert identical(copy.deepcopy(model).parameters(), model.parameters())
    assert identical(pickle.loads(pickle.dumps(model)).parameters(), model.parameters())
    assert not model.eval().module.training
    accelerator.prepare(adamw(model.parameters()))
    with collectives() as names:
        with accelerator.no_sync(model.train()), accelerator.trigger_sync_in_backward(model):
            accelerator.backward(loss_of(model, own_batches()[0]))
        with accelerator.join_uneven_inputs([model]):
            accelerator.backward(loss_of(model, own_batches()[1]))
    assert names == []
    frozen = network().requires_grad_(False)
    assert accelerator.prepare(frozen) is frozen
    batches = accelerator.prepare(DataLoader(torch.arange(7), batch_size=2))
    return torch.cat([accelerator.gather_for_metrics(batch) for batch in batches]).tolist()


def test_what_scripts_do_with_a_prepared_model(ranks):
    assert ranks(2).run(use_the_wrapper) == [list(range(7))] * 2


def train_compiled(by):
    accelerator = with_demo(**{"dynamo_backend": "eager"} if by == "accelerate" else {})
    plain = network(seed=rank())
    optimizer = adamw(plain.parameters())
    model = torch.compile(plain, backend="eager") if by == "script, before" else plain
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, schedule(optimizer))
    if by == "script, after":
        model = torch.compile(model, backend="eager")
    if by == "accelerate":
        assert list(model.state_dict())[0] == "_orig_mod.module.0.weight"  # as under DDP
        assert accelerator.unwrap_model(model, keep_torch_compile=False) is plain
    return train(accelerator, model, optimizer, scheduler, own_batches())


@pytest.mark.parametrize("by", mostly_slow(["accelerate", "script, before", "script, after"], every=2))
def test_torch_compile(ranks, by):
    assert identical(*ranks(2).run(train_compiled, by), ranks(2).run(plain_loop)[0])


def two_models(folder, load=False, saving_ranks=(0, 1, 2), warns=None, automatic=False):
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=automatic)
    accelerator = with_demo(project_config=project)
    first, second = network(seed=rank()), network(seed=9 + rank())
    optimizers = adamw(first.parameters()), torch.optim.SGD(second.parameters(), lr=0.01, momentum=0.9)
    first, second, *optimizers = accelerator.prepare(first, second, *optimizers)

    def run(batches):
        for batch in batches:
            accelerator.backward(loss_of(torch.nn.Sequential(first, second), batch))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    if load:
        expected = (warns or {}).get(rank())
        with pytest.warns(UserWarning, match=expected) if expected else contextlib.nullcontext():
            accelerator.load_state(None if automatic else folder)
    else:
        run(own_batches()[:3])
        if rank() in saving_ranks:
            accelerator.save_state(None if automatic else folder)
    run(own_batches()[3:])
    accelerator.wait_for_everyone()  # under SGD the workers' weights differ until then
    return snapshot([*first.parameters(), *second.parameters()]), accelerator._demo_session.savings.totals()["steps"]


@pytest.mark.parametrize("automatic", mostly_slow([False, True], every=2))
def test_several_models_resume_bit_exactly(ranks, tmp_path, automatic):
    whole = ranks(3).run(two_models, tmp_path, automatic=automatic)
    weights, steps = zip(*whole, *ranks(3).run(two_models, tmp_path, load=True, automatic=automatic), strict=True)
    assert identical(*weights)
    assert set(steps) == {16}


def test_saving_on_the_main_process_alone_does_not_hang_and_warns_on_loading(ranks, tmp_path):
    ranks(2).run(two_models, tmp_path, saving_ranks=[0])
    first, second = ranks(2).run(two_models, tmp_path, load=True, warns={1: "no momentum for rank 1"})
    assert identical(first[0], second[0])


def test_resume_with_fewer_workers(ranks, tmp_path):
    ranks(3).run(two_models, tmp_path)
    warns = dict.fromkeys(range(2), "mean momentum of the 3 that were saved")
    first, second = ranks(2).run(two_models, tmp_path, load=True, warns=warns)
    assert identical(first[0], second[0])


def refusals():
    accelerator = with_demo()
    model = accelerator.prepare(network())
    with pytest.raises(ValueError, match="cannot be combined with LocalSGD"):
        LocalSGD(accelerator, model, local_sgd_steps=4)
    LocalSGD(accelerator, model, local_sgd_steps=4, enabled=False)
    with pytest.raises(RuntimeError, match="cannot join uneven inputs"):
        accelerator.join_uneven_inputs([model], even_batches=False)
    with pytest.raises(RuntimeError, match=r"never handed over.*accelerator.prepare\(\)"):
        adamw(model.parameters()).step()
    with pytest.raises(TypeError, match="already wrapped in DistributedDataParallel"):
        accelerator.prepare(DistributedDataParallel(network()))
    with pytest.raises(ValueError, match="already has DeMo with other options"):
        DeMoPlugin(topk=3).attach(accelerator)

    hook = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)
    with pytest.raises(ValueError, match="DDP communication hook"):
        with_demo(kwargs_handlers=[hook]).prepare(network())

    late = stock()
    assert type(late.prepare(network())) is DistributedDataParallel  # the others' plugins leave this one alone
    with pytest.raises(RuntimeError, match="Attach the plugin first"):
        DeMoPlugin().attach(late)

    with pytest.raises(RuntimeError, match="topk is 5 on rank 0 but 6 on rank 1"):
        prepare(with_demo({"topk": 5 + rank()}))

    forget_accelerate()
    os.environ.pop("ACCELERATE_USE_CPU", None)
    if (unconnected := Accelerator()).num_processes == 1:  # not with a GPU, or in older versions
        with pytest.raises(RuntimeError, match="2 processes were launched, but Accelerate did not connect them"):
            DeMoPlugin().attach(unconnected)


def test_refusals_reach_every_rank(ranks):
    ranks(2).run(refusals)
