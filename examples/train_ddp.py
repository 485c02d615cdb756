"""Train a small GPT on Shakespeare: `LIGHTNING_DEMO=demo torchrun --nproc-per-node 2 train_ddp.py`.

It imports nothing of lightning-demo. Without the variable, it is plain DistributedDataParallel.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from shakespeare import GPT, load_windows, warm_up_and_decay
from torch.nn.parallel import DistributedDataParallel

BATCH = 16  # windows for each rank


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to every 100 steps, and to resume from")
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(args.seed)
    train, validation = load_windows(args.steps * ranks * BATCH, args.seed)
    batches = train.tensors[0].unflatten(0, (args.steps, ranks, BATCH))[:, rank]

    network = GPT().to(device)
    model = DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, betas=(0.9, 0.99), weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: warm_up_and_decay(step, args.steps))
    parts = {"model": network, "optimizer": optimizer, "scheduler": scheduler}
    if args.checkpoint and args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, map_location="cpu", weights_only=True).items():
            parts[name].load_state_dict(state)

    for step in range(scheduler.last_epoch + 1, args.steps + 1):
        loss = model(batches[step - 1].to(device))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step % 100 == 0 and rank == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
            if args.checkpoint:
                torch.save({name: part.state_dict() for name, part in parts.items()}, f"{args.checkpoint}.new")
                os.replace(f"{args.checkpoint}.new", args.checkpoint)

    if rank == 0:
        with torch.no_grad():
            losses = [network.eval()(each.to(device)) * len(each) for each in validation.tensors[0].split(64)]
        print(f"validation loss: {sum(losses) / len(validation):.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
