"""Small LightningModules, and a Trainer that fits them on ranks that are already connected."""

import lightning.pytorch as pl
import pytorch_lightning
import torch
import torch.distributed as dist
from ranks import rank, snapshot
from toys import adamw, loader, loss_of, network, schedule


class Steps:
    def __init__(self, norm: bool = False):
        super().__init__()
        self.net = network(seed=rank(), norm=norm)  # the strategy must make the ranks equal
        self.history = []

    def training_step(self, batch):
        return loss_of(self.net, batch)

    def on_train_batch_end(self, *_):
        self.history.append(snapshot(self.parameters()))

    def train_dataloader(self):
        return loader()

    def configure_optimizers(self):
        optimizer = adamw(self.parameters())
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule(optimizer), "interval": "step"}}


class Toy(Steps, pl.LightningModule):
    pass


class StandaloneToy(Steps, pytorch_lightning.LightningModule):
    pass


def quiet():
    return {
        "accelerator": "cpu",
        "devices": dist.get_world_size(),
        "max_epochs": 1,
        "use_distributed_sampler": False,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }


def fit(model, package=pl, ckpt_path=None, **arguments):
    trainer = package.Trainer(**{"strategy": "demo", **quiet(), **arguments})
    trainer.fit(model, ckpt_path=ckpt_path)
    return trainer


class Validating(Toy):
    def val_dataloader(self):
        return loader(1)

    def validation_step(self, batch):
        self.seen = snapshot(self.buffers())


class GAN(Toy):
    """The critic steps on every batch and the generator on every third."""

    def __init__(self):
        super().__init__()
        self.critic, self.automatic_optimization = network(seed=5 + rank(), norm=True), False

    def configure_optimizers(self):
        return adamw(self.net.parameters()), torch.optim.SGD(self.critic.parameters(), lr=0.01, momentum=0.9)

    def training_step(self, batch, index):
        for optimizer, sign, period in zip(self.optimizers(), (1, -1), (3, 1), strict=True):
            if index % period == 0:
                with optimizer.toggle_model():
                    optimizer.zero_grad()
                    self.manual_backward(sign * self.critic(self.net(batch)).tanh().mean())
                    optimizer.step()


class Everything(Validating):
    def test_step(self, batch):
        self.log("loss", loss_of(self.net, batch))

    def predict_step(self, batch):
        return self.net(batch)
