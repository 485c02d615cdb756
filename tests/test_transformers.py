import contextlib
import io

import torch
from ranks import identical, snapshot
from test_accelerate import forget_accelerate
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from accelerate_plugin import DeMoPlugin


def tiny_trainer(folder, **arguments):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=16, n_embd=32, n_layer=1, n_head=2))
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50, (96, 16))]
    arguments = TrainingArguments(
        str(folder),
        max_steps=6,
        learning_rate=1e-2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_steps=3,
        logging_steps=3,
        report_to="none",
        disable_tqdm=True,
        **arguments,
    )
    return Trainer(model, arguments, train_dataset=data, eval_dataset=data[:8])


def train(folder, resume=None):
    forget_accelerate()
    trainer, printed = tiny_trainer(folder, use_cpu=True), io.StringIO()
    DeMoPlugin().attach(trainer.accelerator)
    with contextlib.redirect_stdout(printed):
        trainer.train(resume)
        assert trainer.evaluate()["eval_loss"] > 0
    sent = [entry["comm/sent_bytes"] for entry in trainer.state.log_history if "loss" in entry]
    return snapshot(trainer.model.parameters()), sent, printed.getvalue()


def evaluate_then_train_twice(folder):
    forget_accelerate()
    trainer = tiny_trainer(folder, use_cpu=True, bf16=True, eval_strategy="steps", load_best_model_at_end=True)
    DeMoPlugin().attach(trainer.accelerator)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    return snapshot(trainer.model.parameters())


def test_trainer_used_in_other_ways(ranks, tmp_path):
    assert identical(*ranks(2).run(evaluate_then_train_twice, tmp_path))


def test_trainer_trains_logs_and_resumes_bit_exactly(ranks, tmp_path):
    whole = ranks(2).run(train, tmp_path / "whole")
    resumed = ranks(2).run(train, tmp_path / "resumed", str(tmp_path / "whole" / "checkpoint-3"))
    weights, sent, printed = zip(*whole, *resumed, strict=True)
    assert identical(*weights)
    assert sent[0][1] == 2 * sent[0][0] > 0
    assert sent[2] == sent[0]
    assert [text.count("6 steps, 2 workers") for text in printed] == [1, 0, 1, 0]
