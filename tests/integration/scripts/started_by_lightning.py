"""A script that imports nothing of ours, and lets Lightning start the ranks."""

import importlib
import os
import sys

import torch
from torch.utils.data import DataLoader

package_name, strategy = sys.argv[1:]
package = importlib.import_module(package_name)
assert "lightning_demo" not in sys.modules or __name__ != "__main__" or "LIGHTNING_DEMO" in os.environ


def report(weight, rank):
    print(f"\nrank {rank} weights {weight.detach().double().sum().item()!r}\n", end="", flush=True)


def loop(fabric):
    model = torch.nn.Linear(30, 30)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    for _ in range(4):
        fabric.backward(model(torch.randn(2, 30) + fabric.global_rank).square().mean())
        optimizer.step()
    fabric.barrier()
    report(model.weight, fabric.global_rank)


class Toy(getattr(package, "LightningModule", object)):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(30, 30)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def on_train_end(self):
        report(self.layer.weight, self.global_rank)


if __name__ == "__main__":
    if "fabric" in package_name:
        package.Fabric(accelerator="cpu", devices=2, strategy=strategy).launch(loop)
    else:
        model = Toy()
        trainer = package.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, logger=False)
        trainer.fit(model, DataLoader(torch.randn(16, 30), batch_size=2))
        assert trainer.callback_metrics["comm/ddp_bytes"] > 0
        report(model.layer.weight, "main")
        trainer.save_checkpoint("after.ckpt")
