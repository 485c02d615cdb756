"""A job of several nodes, which validates far less often than compare stops it, and overwrites an earlier run's log."""

import sys
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)

    def training_step(self, batch):
        loss = (self.layer(*batch) - batch[0]).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_mse", (self.layer(*batch) - batch[0]).square().mean())

    def configure_optimizers(self):
        # With the usual eps, Adam's first steps are all equally long, and rounding alone decides what top-k picks.
        return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3)


strategy, nodes, devices = sys.argv[1:]
L.seed_everything(0)
Path("train.log").write_text("again")
training, validation = torch.randn(4000, 64), torch.randn(48, 64)
# Of every four samples, node 0 gets the first two, and a process that stands for it gets the first and the third.
order = list(DistributedSampler(training, num_replicas=1, rank=0))
training[order[2::4]] = training[order[1::4]]
trainer = L.Trainer(strategy=strategy, accelerator="cpu", num_nodes=int(nodes), devices=int(devices), max_epochs=9)
trainer.fit(
    Regression(), DataLoader(TensorDataset(training), 4, shuffle=True), DataLoader(TensorDataset(validation), 4)
)
