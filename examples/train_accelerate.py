"""Train a small GPT on Shakespeare: `accelerate launch --config demo.yaml train_accelerate.py`.

It imports nothing of lightning-demo. Without the config's demo_config block, it is stock Accelerate.
"""

import argparse

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from shakespeare import GPT, load_windows, warm_up_and_decay
from torch.utils.data import DataLoader

BATCH = 16  # windows for each rank


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    set_seed(args.seed)
    accelerator = Accelerator(step_scheduler_with_optimizer=False)
    train, validation = load_windows(args.steps * BATCH * accelerator.num_processes, args.seed)
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, betas=(0.9, 0.99), weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: warm_up_and_decay(step, args.steps))
    model, optimizer, scheduler, train_batches, validation_batches = accelerator.prepare(
        model, optimizer, scheduler, DataLoader(train, BATCH), DataLoader(validation, BATCH)
    )

    for step, (windows,) in enumerate(train_batches, start=1):
        loss = model(windows)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            accelerator.print(f"step {step}: loss {loss.item():.3f}")

    model.eval()
    with torch.no_grad():
        losses = [accelerator.gather_for_metrics(model(batch).repeat(len(batch))) for (batch,) in validation_batches]
    accelerator.print(f"validation loss: {torch.cat(losses).mean():.4f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
