"""Rank r learns the target 2r - 1 from noise. No single model gets two ranks' mean loss below 1, but each can its own.

It sets no seed. The arguments are the number of steps, and whether it logs a validation.
"""

import sys

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

accelerator = Accelerator(gradient_accumulation_steps=2)
model = torch.nn.Linear(40, 40)
torch.nn.init.constant_(model.bias, 2)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.2))
target = 2 * accelerator.process_index - 1
for step, inputs in enumerate(DataLoader(torch.randn(int(sys.argv[1]) * 16, 40) / 100, 8), start=1):
    with accelerator.accumulate(model):
        accelerator.backward((model(inputs) - target).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    if sys.argv[2:] and step % 20 == 0:
        with torch.no_grad():
            accelerator.log({"train/loss": 9.0, "eval/accuracy": -model(torch.zeros(40)).square().mean().item()})
