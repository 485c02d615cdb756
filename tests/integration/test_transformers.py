import contextlib
import io

import pytest
import torch
from fronts import METHODS
from ranks import collectives, identical, snapshot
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


@pytest.mark.parametrize("method", METHODS)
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
