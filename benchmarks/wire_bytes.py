"""The bytes a step between two hosts, by the kernel's count and by the callback's, for one and two ranks on each.

The hosts are network namespaces: see hosts.py for what that needs.
"""

import argparse
import sys
from dataclasses import replace

from hosts import Refused, Wire, two_hosts
from link_job import Run, measure

# At this speed the shaper cuts offloaded packets into frames, so the kernel counts each frame's headers.
WIRE = Wire(100)
PERIOD = 32
RUNS = {
    "DDP": Run("ddp", 6, warm_up=2),
    "DeMo": Run("demo", 22, warm_up=2),
    "MT-DAO": Run("mtdao", PERIOD + 2, {"sync_every": PERIOD}, warm_up=2),
}
# It never averages, so all that crosses is the watchdog's traffic, which goes by time and not by steps.
SILENT = Run("mtdao", 42, {"sync_every": 1000}, warm_up=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], help="on each host")
    parser.add_argument("--quick", action="store_true", help="a smaller model")
    args = parser.parse_args()
    runs = [replace(run, batch=1, width=256, layers=1 if args.quick else 4) for run in (*RUNS.values(), SILENT)]

    print("| Method | Ranks a host | Kernel | Of that, the watchdog | Callback | Callback / kernel | DDP / method |")
    print("|---|---|---|---|---|---|---|")
    with two_hosts(WIRE) as hosts:
        for ranks in args.ranks:
            ddp, demo, mtdao, silent = measure(hosts, runs, ranks)
            watchdog_rate = silent["step_bytes"] / silent["step_seconds"]
            for name, record in zip(RUNS, (ddp, demo, mtdao), strict=True):
                kernel, watchdog = record["step_bytes"], 0 if record is ddp else watchdog_rate * record["step_seconds"]
                counted = demo["step_ddp_bytes"] if record is ddp else record["step_sent_bytes"]
                figures = f"{kernel:,.0f} | {watchdog:,.0f} | {counted:,.0f} | {counted / kernel:.3f}"
                print(f"| {name} | {ranks} | {figures} | {ddp['step_bytes'] / kernel:.1f} |", flush=True)
            print(
                f"With {ranks} on each host, the watchdog sends {watchdog_rate:,.0f} bytes a second.", file=sys.stderr
            )


if __name__ == "__main__":
    try:
        main()
    except Refused as error:
        sys.exit(str(error))
