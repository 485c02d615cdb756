"""Start three nodes on this machine's CPU, kill the first one, and bring it back. The others keep training.

All that the training script needs for this is `min_workers`.
"""

import argparse
import os
import subprocess
import sys
import zlib
from typing import Any

NODES, REPORT_EVERY = 3, 10


def train(steps: int) -> None:
    """One node."""
    import lightning as L
    import torch
    from lightning.pytorch.callbacks import LambdaCallback
    from shakespeare import load_windows
    from torch.utils.data import DataLoader
    from train_lightning import BATCH, CharacterModel

    from lightning_demo import DeMoStrategy

    def report(trainer: L.Trainer, *_: Any) -> None:
        if trainer.global_step % REPORT_EVERY == 0 and trainer.global_rank == 1:
            workers, loss = (float(trainer.callback_metrics[name]) for name in ("comm/workers", "loss"))
            print(f"step {trainer.global_step}: {workers:.0f} workers, loss {loss:.3f}", flush=True)

    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(
        strategy=DeMoStrategy(min_workers=2),
        accelerator="cpu",
        devices=1,
        num_nodes=NODES,
        max_steps=steps,
        gradient_clip_val=1.0,
        limit_val_batches=0,
        log_every_n_steps=REPORT_EVERY,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        callbacks=LambdaCallback(on_train_batch_end=report),
    )
    model = CharacterModel(3e-3)
    trainer.fit(model, DataLoader(load_windows(steps * BATCH * NODES, 0)[0], BATCH))
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print(f"Node {trainer.node_rank} ends with weights whose checksum is {zlib.crc32(weights):08x}.", flush=True)


def start(node: int, port: int) -> "subprocess.Popen[str]":
    """With the variables that torchrun would set. The output of node 1 comes to us."""
    place = {"RANK": node, "NODE_RANK": node, "WORLD_SIZE": NODES, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
    environment = os.environ | {name: str(value) for name, value in place.items()}
    output = subprocess.PIPE if node == 1 else None
    return subprocess.Popen([sys.executable, *sys.argv, "--as-node"], env=environment, stdout=output, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--kill-at", type=int, default=50, help="the step. It is started again 20 steps later")
    parser.add_argument("--port", type=int, default=29500, help="the job uses the three after it")
    parser.add_argument("--as-node", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_node:
        train(args.steps)
        return

    nodes = [start(node, args.port) for node in range(NODES)]
    kill_at = max(args.kill_at // REPORT_EVERY, 1) * REPORT_EVERY
    try:
        for line in nodes[1].stdout:
            print(line, end="", flush=True)
            if line.startswith(f"step {kill_at}:"):
                print("Killing node 0.", flush=True)
                nodes[0].kill()
            if line.startswith(f"step {kill_at + 2 * REPORT_EVERY}:"):
                print("Starting node 0 again, with the same command.", flush=True)
                nodes[0] = start(0, args.port)
        statuses = [node.wait(60) for node in nodes]
    except subprocess.TimeoutExpired:
        sys.exit("The job ended before node 0 was back. Give it more --steps.")
    finally:
        for node in nodes:
            node.kill()
    sys.exit(any(statuses))


if __name__ == "__main__":
    main()
