"""What a job under min_workers survives, how many steps it makes meanwhile, and what it learns.

Each node is a process in a network namespace: see hosts.py for what that needs.
"""

import argparse
import gc
import sys

import torch
import torch._dynamo  # which every node's optimizer would import
from churn import job, loss, soak, steps
from hosts import Refused


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    of_soak, of_steps, of_loss = (
        parts.add_parser(name, help=module.__doc__.partition("\n")[0], description=module.__doc__)
        for name, module in {"soak": soak, "steps": steps, "loss": loss}.items()
    )
    of_soak.add_argument("--events", type=int, default=300)
    of_soak.add_argument("--most-nodes", type=int, default=8)
    of_soak.add_argument("--drop-after", type=float, default=4, help="the job's option, in seconds")
    of_steps.add_argument("--minutes", type=float, default=5, help="for each method")
    of_steps.add_argument("--failure-every", type=float, default=60, help="seconds")
    of_steps.add_argument("--step-seconds", type=float, default=0.5, help="a pause that stands for a GPU's work")
    of_steps.add_argument("--start-seconds", type=float, default=10, help="one that stands for starting a script")
    of_loss.add_argument("--steps", type=int, default=600)
    of_loss.add_argument("--width", type=int, default=64, help="of the GPT")
    for part in (of_steps, of_loss):
        part.add_argument("--methods", nargs="+", choices=["demo", "mtdao"], default=["demo", "mtdao"])
    for part in (of_soak, of_loss):
        part.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    job.windows(0)
    gc.freeze()
    if args.part == "soak":
        sys.exit(not soak.run(args.events, args.most_nodes, args.drop_after, args.seed))
    elif args.part == "steps":
        for method in args.methods:
            steps.run(method, args.minutes, args.failure_every, args.step_seconds, args.start_seconds)
    else:
        loss.run(args.methods, args.steps, args.width, args.seed)


if __name__ == "__main__":
    try:
        main()
    except Refused as error:
        sys.exit(str(error))
