"""The example's validation loss under DeMo and under DDP, with the same optimizer, seed and batches."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader

from lightning_demo import CommSavings, DeMoStrategy

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from shakespeare import load_windows, warm_up_and_decay
from train_lightning import BATCH, CharacterModel


class Lion(torch.optim.Optimizer):
    """The sign method of arXiv 2302.06675, which torch does not ship."""

    def __init__(self, params: Any, lr: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": 0.1})

    def step(self, closure: Any) -> Any:
        loss = closure()
        with torch.no_grad():
            for group in self.param_groups:
                for param in group["params"]:
                    momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
                    param.mul_(1 - group["lr"] * group["weight_decay"])
                    param.sub_(momentum.lerp(param.grad, 0.1).sign_(), alpha=group["lr"])
                    momentum.lerp_(param.grad, 0.01)
        return loss


class OtherOptimizer(CharacterModel):
    def __init__(self, lr: float, name: str) -> None:
        super().__init__(lr)
        self.name = name
        if name == "muon":  # it takes matrices only
            for param in self.parameters():
                param.requires_grad_(param.ndim == 2)

    def configure_optimizers(self) -> Any:
        if self.name == "sgd":
            optimizer = torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)
        elif self.name == "lion":
            optimizer = Lion(self.parameters(), self.lr)
        else:
            matrices = [param for param in self.parameters() if param.requires_grad]
            optimizer = torch.optim.Muon(matrices, self.lr, adjust_lr_fn="match_rms_adamw")
        steps = self.trainer.max_steps
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: warm_up_and_decay(step, steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def validation_loss(args: argparse.Namespace, seed: int, options: dict[str, Any] | None) -> float:
    L.seed_everything(seed, verbose=False)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(
        strategy="ddp" if options is None else DeMoStrategy(**options),
        accelerator="cpu",
        devices=args.workers,
        max_steps=args.steps,
        gradient_clip_val=1.0,
        callbacks=[CommSavings(table=False)],
        **quiet,
    )
    train, validation = load_windows(args.steps * BATCH * args.workers, seed)
    model = CharacterModel(args.lr) if args.optimizer == "adamw" else OtherOptimizer(args.lr, args.optimizer)
    trainer.fit(model, DataLoader(train, BATCH), DataLoader(validation, 4 * BATCH))
    return float(trainer.callback_metrics["val_loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", default="adamw", choices=["adamw", "sgd", "lion", "muon"])
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--options", type=json.loads, nargs="+", default=[{}], help="""Such as '{"topk": 8}'.""")
    args = parser.parse_args()

    for seed in args.seeds:
        ddp = validation_loss(args, seed, None)
        for options in args.options:
            demo = validation_loss(args, seed, options)
            if torch.distributed.get_rank() == 0:
                setting = f"{args.optimizer}, lr {args.lr}, {args.steps} steps, {args.workers} workers, seed {seed}"
                print(f"{setting}, {options}: DDP {ddp:.4f}, DeMo {demo:.4f} ({demo / ddp - 1:+.2%})", flush=True)


if __name__ == "__main__":
    main()
