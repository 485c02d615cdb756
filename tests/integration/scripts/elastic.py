"""An ordinary script for three nodes that resumes from its last checkpoint. It never ends by itself."""

import os
import sys
import time
from pathlib import Path

import lightning as L
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

from accelerate_plugin import MTDAOPlugin

HELD_OUT = torch.randn(512, 20, generator=torch.Generator().manual_seed(0))


def loss_of(model, inputs):
    return (model(inputs) - inputs.roll(1, 1)).square().mean()


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(20, 70), nn.Tanh(), nn.Linear(70, 20))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self):
        time.sleep(0.05)
        if torch.distributed.get_rank() == 0:
            with open("losses", "a") as file:
                print(
                    torch.distributed.get_world_size(), int(self.steps), loss_of(self.net, HELD_OUT).item(), file=file
                )
        self.steps += 1
        return loss_of(self.net, torch.randn(32, 20))

    def training_step(self, _):
        return self()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 2e-3)


Path(f"{os.environ['NODE']}.pid").write_text(str(os.getpid()))
model, resumes = Module(), Path("latest.ckpt").exists()
if sys.argv[1] == "trainer":
    saver = L.pytorch.callbacks.ModelCheckpoint(".", "latest", every_n_train_steps=5, enable_version_counter=False)
    quiet = {"logger": False, "enable_progress_bar": False, "callbacks": [saver]}
    trainer = L.Trainer(strategy="demo", accelerator="cpu", devices=1, num_nodes=3, max_steps=10**6, **quiet)
    trainer.fit(model, DataLoader(range(10**6)), ckpt_path="latest.ckpt" if resumes else None)
else:
    accelerator = MTDAOPlugin(sync_every=4).attach(Accelerator(cpu=True))
    prepared, optimizer = accelerator.prepare(model, model.configure_optimizers())
    if resumes:
        accelerator.load_state("latest.ckpt")
    while True:
        accelerator.backward(prepared())
        optimizer.step()
        optimizer.zero_grad()
        if model.steps % 5 == 0:
            accelerator.save_state("latest.ckpt")
