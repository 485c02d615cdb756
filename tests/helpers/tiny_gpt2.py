"""A tiny GPT-2 for the tests of transformers' Trainer."""

import torch
from fronts import forget_accelerate
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, Trainer, TrainingArguments

from accelerate_plugin import DeMoPlugin, MTDAOPlugin


def write(folder):
    """Save a stand-in for distilgpt2, so that the example runs with no network."""
    vocabulary = {word: number for number, word in enumerate(["?", ",", ":", ".", "the", "I", "and", "to", "of"])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = GPT2Config(vocab_size=len(vocabulary), n_positions=64, n_embd=32, n_layer=1, n_head=2)
    GPT2LMHeadModel(config).save_pretrained(folder)


def tiny_trainer(folder, **arguments):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=16, n_embd=32, n_layer=1, n_head=2))
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50, (96, 16))]
    arguments = TrainingArguments(
        str(folder),
        learning_rate=1e-2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        report_to="none",
        disable_tqdm=True,
        **{"max_steps": 6, "save_steps": 3, "logging_steps": 3, **arguments},
    )
    return Trainer(model, arguments, train_dataset=data, eval_dataset=data[:8])


def with_plugin(method, build, **options):
    forget_accelerate()
    trainer = build()
    plugin = DeMoPlugin(**options) if method == "demo" else MTDAOPlugin(**{"sync_every": 2, **options})
    plugin.attach(trainer.accelerator)
    return trainer
