"""A job that comes back from its last checkpoint when a worker dies.

    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
    torchrun --standalone --nproc-per-node 2 --max-restarts 3 train_restartable.py --kill-at 120

On several nodes, replace `--standalone` with `--nnodes MIN:MAX --rdzv-backend c10d --rdzv-endpoint HOST:PORT`. The job
then goes on with however many nodes it has.
The variable gives each attempt a new store. In a shared one, a rank may find its peers' old addresses.
"""

import argparse
import os
import signal
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from shakespeare import load_windows
from torch.utils.data import DataLoader
from train_lightning import BATCH, CharacterModel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategy", default="demo")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--folder", type=Path, default=Path("checkpoints"))
    parser.add_argument("--kill-at", type=int, help="a drill: the last rank dies after this step, on the first attempt")
    args = parser.parse_args()

    def drill(trainer: L.Trainer, *_: Any) -> None:
        is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        if is_first_attempt and (trainer.global_step, trainer.global_rank) == (args.kill_at, trainer.world_size - 1):
            os.kill(os.getpid(), signal.SIGKILL)

    def announce(trainer: L.Trainer, _: Any) -> None:
        if trainer.global_step:
            trainer.print(f"resuming after step {trainer.global_step}")

    saver = ModelCheckpoint(args.folder, "latest", every_n_train_steps=args.save_every, enable_version_counter=False)
    trainer = L.Trainer(
        strategy=args.strategy,
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        max_steps=args.steps,
        gradient_clip_val=1.0,
        limit_val_batches=0,
        logger=False,
        callbacks=[saver, LambdaCallback(on_train_start=announce, on_train_batch_end=drill)],
    )
    # A plain DataLoader starts over on resuming, so each attempt draws other windows.
    train, _ = load_windows(args.steps * BATCH * trainer.world_size, int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
    latest = args.folder / "latest.ckpt"
    trainer.fit(CharacterModel(3e-3), DataLoader(train, BATCH), ckpt_path=latest if latest.exists() else None)
    trainer.print(f"finished step {trainer.global_step}")


if __name__ == "__main__":
    main()
