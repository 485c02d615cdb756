"""Lightning under Ray Train, on a local cluster: a run with checkpoints, a resume from the first, and MT-DAO."""

import sys
from pathlib import Path

import lightning.pytorch as pl
import ray
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.lightning import RayLightningEnvironment, RayTrainReportCallback, prepare_trainer
from ray.train.torch import TorchTrainer
from torch.utils.data import DataLoader

FOLDER = Path(sys.argv[1])


class Toy(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1000, 600)  # large enough for rank files

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(strategy, checkpoint=None, **arguments):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = prepare_trainer(pl.Trainer(strategy=strategy, accelerator="cpu", max_epochs=2, **quiet, **arguments))
    model, data = Toy(), torch.randn(12, 1000, generator=torch.Generator().manual_seed(0))
    trainer.fit(model, DataLoader(data, batch_size=2), ckpt_path=checkpoint)
    total = model.layer.weight.detach().double().sum().item()
    with (FOLDER / f"rank{trainer.global_rank}.txt").open("a") as file:
        print(strategy, trainer.global_step, total, trainer.callback_metrics["comm/savings"].item(), file=file)


def train():
    fit("demo", plugins=[RayLightningEnvironment()], callbacks=[RayTrainReportCallback()])
    first = min(each for each in (FOLDER / "run").glob("checkpoint_*") if each.is_dir())
    fit("demo", first / RayTrainReportCallback.CHECKPOINT_NAME)
    fit("mtdao")


if __name__ == "__main__":
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=80 << 20, _node_ip_address="127.0.0.1")
    run = RunConfig(name="run", storage_path=str(FOLDER))
    TorchTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=run).fit()
    ray.shutdown()
