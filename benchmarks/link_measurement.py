"""How near the measurement behind the report and `doctor` comes to the rate of a shaped link. See hosts.py."""

import argparse
import multiprocessing
import os
import time

import torch
import torch.distributed as dist
from hosts import Hosts, Wire, two_hosts

from lightning_demo.distributed.topology import Topology
from lightning_demo.sync.link import measure_link
from lightning_demo.units import show_bandwidth, show_seconds

WIRES = (Wire(20), Wire(100), Wire(1000), Wire(20, 40), Wire(100, 50))
LAYOUTS = ((1, 1), (2, 2), (3, 1))  # the ranks on each of the two hosts, and in each worker


def measure(hosts: Hosts, place: dict[str, str], wire: Wire, ranks_per_worker: int, repeats: int) -> None:
    os.environ.update(place)
    hosts.enter(int(place["NODE_RANK"]))
    dist.init_process_group("gloo")
    topology, began = Topology.form(ranks_per_worker), time.perf_counter()
    links = [measure_link(topology, torch.device("cpu")).link for _ in range(repeats)]
    if topology.world.rank == 0:
        rates = ", ".join(f"{show_bandwidth(rate)} ({rate / 1e6 / wire.megabits - 1:+.0%})" for rate, _ in links)
        times = show_seconds(links[0].latency), show_seconds((time.perf_counter() - began) / repeats)
        print(f"| {wire} | {topology.workers} of {ranks_per_worker} | {rates} | {' | '.join(times)} |", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    repeats, fork = parser.parse_args().repeats, multiprocessing.get_context("fork")
    print("| Link | Workers | Measured | Round trip | A measurement takes |\n|---|---|---|---|---|", flush=True)
    for wire in WIRES:
        with two_hosts(wire) as hosts:
            for ranks_per_host, ranks_per_worker in LAYOUTS:
                ranks = [
                    fork.Process(target=measure, args=(hosts, place, wire, ranks_per_worker, repeats))
                    for place in hosts.environments(ranks_per_host)
                ]
                for rank in ranks:
                    rank.start()
                for rank in ranks:
                    rank.join()
                if any(rank.exitcode for rank in ranks):
                    raise SystemExit("A rank failed.")


if __name__ == "__main__":
    main()
