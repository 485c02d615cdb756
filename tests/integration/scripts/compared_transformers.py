"""The schedule of a long run, and an evaluation that is not due before its end."""

import torch
from transformers import Trainer, TrainingArguments


class Regression(torch.nn.Linear):
    def forward(self, rows, labels):
        return {"loss": (super().forward(rows) - labels).square().mean()}


rows = [{"rows": row, "labels": row} for row in torch.randn(400, 8)]
schedule = {"max_steps": 10_000, "warmup_steps": 100, "per_device_train_batch_size": 4}
arguments = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", report_to="none", **schedule)
Trainer(Regression(8, 8), arguments, train_dataset=rows[16:], eval_dataset=rows[:16]).train()
