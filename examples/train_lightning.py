"""Train a small GPT on Shakespeare. It imports nothing of lightning-demo: `--strategy ddp` is stock Lightning."""

import argparse
from typing import Any

import lightning as L
import torch
from shakespeare import GPT, load_windows, warm_up_and_decay
from torch import Tensor
from torch.utils.data import DataLoader

BATCH = 16  # windows for each rank


class CharacterModel(L.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.gpt = GPT()
        self.lr = lr

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = self.gpt(*batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.gpt(*batch), sync_dist=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr, betas=(0.9, 0.99), weight_decay=0.1)
        steps = self.trainer.max_steps
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: warm_up_and_decay(step, steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", default="demo")
    parser.add_argument("--devices", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--num-nodes", type=int, default=1)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    L.seed_everything(args.seed, verbose=False)
    trainer = L.Trainer(
        strategy=args.strategy,
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=args.devices,
        num_nodes=args.num_nodes,
        max_steps=args.steps,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
    )
    train, validation = load_windows(args.steps * BATCH * trainer.world_size, args.seed)
    trainer.fit(CharacterModel(args.lr), DataLoader(train, BATCH), DataLoader(validation, 4 * BATCH))
    if trainer.is_global_zero:
        print(f"validation loss: {trainer.callback_metrics['val_loss']:.4f}")


if __name__ == "__main__":
    main()
