"""The bytes that cross between two hosts, by the kernel's count and by the callback's, for one and two ranks on each.

The hosts are network namespaces: see hosts.py for what that needs.
"""

import argparse
import sys
from dataclasses import replace

from hosts import Refused, Wire, two_hosts
from link_job import Run, measure

from lightning_demo.options import MTDAOOptions

# At this speed the shaper cuts offloaded packets into frames, so the kernel counts each frame's headers.
WIRE = Wire(100)
PERIOD = MTDAOOptions().sync_every
RUNS = {
    "DDP": Run("ddp", 6, warm_up=2),
    "DeMo": Run("demo", 22, warm_up=2),
    "MT-DAO": Run("mtdao", PERIOD + 2, warm_up=2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], help="on each host")
    parser.add_argument("--quick", action="store_true", help="a smaller model")
    args = parser.parse_args()
    size = {"width": 128, "layers": 1} if args.quick else {"width": 256, "layers": 4}
    runs = [replace(run, batch=1, **size) for run in RUNS.values()]

    print(
        "| Method | Ranks a host | Kernel, bytes a step | Callback | Callback / kernel | DDP's / ours, by the kernel |"
    )
    print("|---|---|---|---|---|---|")
    with two_hosts(WIRE) as hosts:
        for ranks in args.ranks:
            records = dict(zip(RUNS, measure(hosts, runs, ranks), strict=True))
            for name, record in records.items():
                kernel = record["step_bytes"]
                counted = records["DeMo"]["step_ddp_bytes"] if name == "DDP" else record["step_sent_bytes"]
                figures = f"{kernel:,.0f} | {counted:,.0f} | {counted / kernel:.3f}"
                print(f"| {name} | {ranks} | {figures} | {records['DDP']['step_bytes'] / kernel:.1f} |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except Refused as error:
        sys.exit(str(error))
