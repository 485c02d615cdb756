"""Trains under Accelerate with no seed, and changes the files of an earlier run in every way that it can."""

import logging
import os
import shutil
import sys
from pathlib import Path

import torch
from accelerate import Accelerator

accelerator = Accelerator(gradient_accumulation_steps=2)
model = torch.nn.Linear(40, 40)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
if accelerator.is_main_process:
    logging.basicConfig(filename="out/train.log")
    logging.warning("again")
    assert Path("out/train.log").read_text() == "earlier\nWARNING:root:again\n"
    shutil.rmtree("out/old")
    os.makedirs("out/new/deep")
    torch.save([1], "out/new/deep/draft.pt")
    os.replace("out/new/deep/draft.pt", "out/best.pt")
    assert torch.load("out/best.pt") == [1]
    assert sorted(os.listdir("out")) == ["best.pt", "new", "old", "state", "train.log"]

for step in range(int(sys.argv[1])):
    with accelerator.accumulate(model):
        inputs = torch.randn(8, 40)
        accelerator.backward((model(inputs) - inputs).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    if step == 5:
        accelerator.save_state("out/state")
Path("out/best.pt").write_text("finished")
