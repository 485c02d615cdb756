import contextlib
import io
import shutil

import pytest
import torch
from fronts import METHODS, forget_accelerate
from marks import mostly_slow
from ranks import collectives, identical, snapshot
from recording import warnings_of
from tiny_gpt2 import tiny_trainer, with_plugin


def train(method, folder, resume=None):
    trainer, printed = with_plugin(method, lambda: tiny_trainer(folder, use_cpu=True)), io.StringIO()
    with contextlib.redirect_stdout(printed):
        trainer.train(resume)
        assert trainer.evaluate()["eval_loss"] > 0
    sent = [entry["comm/sent_bytes"] for entry in trainer.state.log_history if "loss" in entry]
    return snapshot(trainer.model.parameters()), sent, printed.getvalue()


def evaluate_then_train_twice(method, folder):
    arguments = {"use_cpu": True, "bf16": True, "eval_strategy": "steps", "load_best_model_at_end": True}
    trainer = with_plugin(method, lambda: tiny_trainer(folder, **arguments))
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    return snapshot(trainer.model.parameters())


@pytest.mark.parametrize("method", mostly_slow(METHODS, every=2))
def test_trainer_used_in_other_ways(ranks, tmp_path, method):
    assert identical(*ranks(2).run(evaluate_then_train_twice, method, tmp_path))


@pytest.mark.parametrize("method", METHODS)
def test_trainer_trains_logs_and_resumes_bit_exactly(ranks, tmp_path, method):
    whole = ranks(2).run(train, method, tmp_path / "whole")
    resumed = ranks(2).run(train, method, tmp_path / "resumed", str(tmp_path / "whole" / "checkpoint-3"))
    weights, sent, printed = zip(*whole, *resumed, strict=True)
    assert identical(*weights)
    assert sent[0][1] >= 2 * sent[0][0] > 0
    assert sent[2] == sent[0]
    assert [text.count("6 steps, 2 workers") for text in printed] == [1, 0, 1, 0]


def resume_after_a_second_run_failed(folder):
    def fail(*_):
        raise OSError("disk full")

    first, second, third = (with_plugin("demo", lambda: tiny_trainer(folder, use_cpu=True)) for _ in range(3))
    first.train()
    second._save_optimizer_and_scheduler = fail
    with pytest.raises(OSError, match="disk full"):
        second.train()
    torch.distributed.barrier()  # rank 0 may still be writing the model
    with pytest.raises(RuntimeError, match="may come from different runs"):
        third.train(str(folder / "checkpoint-3"))


def test_a_checkpoint_that_another_run_began_to_replace_is_refused(ranks, tmp_path):
    ranks(2).run(resume_after_a_second_run_failed, tmp_path)


def count_collectives(folder, steps, weighs_tokens=False):
    arguments = {"use_cpu": True, "max_steps": steps, "save_strategy": "no", "logging_steps": 100}
    trainer = with_plugin("mtdao", lambda: tiny_trainer(folder, **arguments), sync_every=100)
    trainer.args.average_tokens_across_devices = weighs_tokens
    with collectives() as names:
        trainer.train()
    return len(names)


def test_local_steps_add_no_collective_but_the_count_of_tokens(ranks, tmp_path):
    ranks(2).run(count_collectives, tmp_path, 1)  # the first job also makes the groups
    count = ranks(2).run(count_collectives, tmp_path, 3)[0]
    assert ranks(2).run(count_collectives, tmp_path, 9)[0] == count
    assert ranks(2).run(count_collectives, tmp_path, 3, True)[0] == count + 3


def train_with_a_new_accelerator(folder):
    trainer = with_plugin("mtdao", lambda: tiny_trainer(folder, use_cpu=True, save_strategy="no"))
    trainer.create_accelerator_and_postprocess()  # as hyperparameter_search does for each trial
    trainer.train()
    return type(trainer.optimizer.optimizer).__name__


def test_a_plugin_in_code_stays_on_when_the_trainer_makes_a_new_accelerator(ranks, tmp_path):
    assert ranks(2).run(train_with_a_new_accelerator, tmp_path) == ["MTDAO"] * 2


def train_by_epochs(folder, resume=None, **arguments):
    """Two epochs are 4 steps on two ranks, and 8 on one. Returns each step's rate, what was printed, and warnings."""
    arguments = {"max_steps": -1, "num_train_epochs": 2, "lr_scheduler_type": "cosine", **arguments}
    trainer = with_plugin("demo", lambda: tiny_trainer(folder, use_cpu=True, logging_steps=1, **arguments))
    trainer.train_dataset, printed = trainer.train_dataset[:16], io.StringIO()
    with contextlib.redirect_stdout(printed):
        _, warned = warnings_of(lambda: trainer.train(resume))
    assert trainer.args.max_steps == arguments["max_steps"]
    forget_accelerate()
    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]
    return rates, printed.getvalue(), warned


def test_a_restart_on_fewer_ranks_keeps_the_schedule(ranks, tmp_path):
    planned, _, _ = ranks(2).run(train_by_epochs, tmp_path, save_steps=1)[0]

    def resume(checkpoint, **arguments):
        return train_by_epochs(tmp_path / "one", str(tmp_path / checkpoint), **{"save_strategy": "no", **arguments})

    rates, printed, warned = resume("checkpoint-1", save_strategy="steps")
    assert (rates, len(rates)) == (planned, 4)
    assert "ends at step 4" in printed
    assert "learning rates" not in warned
    assert resume("one/checkpoint-3")[0] == planned
    rates, _, warned = resume("checkpoint-4")
    assert rates == planned
    assert "learning rates" not in warned
    assert len(resume("checkpoint-4", num_train_epochs=3)[0]) == 6
    assert len(resume("checkpoint-4", max_steps=5)[0]) == 5
    (tmp_path / "checkpoint-4" / "demo_schedule.json").unlink()  # as DDP or an earlier release wrote it
    assert "set max_steps=4" in resume("checkpoint-4")[2]


@pytest.mark.slow
def test_a_restart_on_more_ranks_keeps_the_schedule(ranks, tmp_path):
    planned, _, _ = train_by_epochs(tmp_path, save_steps=5)
    shutil.rmtree(tmp_path / "checkpoint-8")
    assert ranks(2).run(train_by_epochs, tmp_path, True)[0][0] == planned
