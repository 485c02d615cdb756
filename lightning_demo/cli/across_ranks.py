"""The doctor's checks on a launched job. Every rank comes to the same findings, unless one of them fails."""

import os
import warnings
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

# Imported after the process group is made, this module keeps gloo's threads alive, and they abort the exit.
import torch.distributed.nn.functional

from lightning_demo.cli import installation, trials
from lightning_demo.cli.findings import Finding, verdict
from lightning_demo.cli.quantities import BadInput
from lightning_demo.distributed import context
from lightning_demo.distributed.communicator import Communicator
from lightning_demo.distributed.topology import Topology
from lightning_demo.options.job import JobOptions
from lightning_demo.sync.link import measure_link
from lightning_demo.units import show_bandwidth, show_seconds


def examine(device_type: str | None, local_rank: int, timeout: float) -> Iterator[Finding]:
    try:
        options = JobOptions(timeout=timeout)
    except ValueError as error:
        raise BadInput(str(error)) from None
    device = _choose_device(device_type, local_rank)
    own = installation.check_versions() + installation.check_hook() if local_rank == 0 else []
    try:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(seconds=timeout))
    except RuntimeError as error:
        yield from own
        yield Finding(
            "FAIL",
            "ranks",
            f"They did not all connect in {timeout:g} s. Check that every node was started, can reach"
            f" {os.environ['MASTER_ADDR']} on port {os.environ['MASTER_PORT']}, and names the right interface in"
            f" GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME. torch says: {_first_line(error)}",
        )
        return
    try:
        yield from _merge(Communicator().all_gather_object(own))
        topology = context.join(local_rank, options, {})
        yield _check_ranks(topology, device)
        yield _check_link(topology, device)
        yield from _try_methods(topology, device)
    except Exception as error:
        if (ours := context.current()) is not None:
            ours.watchdog.report(error)  # or the others would wait for this rank
        yield Finding("FAIL", f"rank {Communicator().rank}", f"{type(error).__name__}: {_first_line(error)}")
    else:
        if (ours := context.current()) is not None:
            ours.leave()
        dist.destroy_process_group()


def _choose_device(device_type: str | None, local_rank: int) -> torch.device:
    gpus = torch.cuda.device_count()
    if device_type == "cpu" or (device_type is None and not gpus):
        return torch.device("cpu")
    if local_rank >= gpus:
        raise BadInput(
            f"Local rank {local_rank} has no GPU: this machine has {gpus}. Start fewer ranks, or use --device cpu."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _merge(by_rank: list[list[Finding]]) -> Iterator[Finding]:
    """Rank 0's findings, and whatever else is wrong on another machine."""
    yield from by_rank[0]
    for rank, findings in enumerate(by_rank):
        news = (finding for finding in findings if finding.status != "ok" and finding not in by_rank[0])
        yield from (finding._replace(detail=f"On rank {rank}: {finding.detail}") for finding in news)


def _check_ranks(topology: Topology, device: torch.device) -> Finding:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    differences = topology.world.differences({**installation.versions(), "the device": name})
    return verdict(
        "ranks",
        differences and f"{differences}. The ranks must compute the same bits, so make the machines alike.",
        f"{topology.workers} workers of {topology.intra_node.size}, on {name} with {dist.get_backend()}",
    )


def _check_link(topology: Topology, device: torch.device) -> Finding:
    bandwidth, latency = measure_link(topology, device)
    flags = "--bandwidth {} --latency {}".format(
        *(text.replace(" ", "") for text in (show_bandwidth(bandwidth), show_seconds(latency)))
    )
    return Finding("ok", "link", f"between workers, as plan takes it: {flags}")


def _try_methods(topology: Topology, device: torch.device) -> Iterator[Finding]:
    """A warning is a finding too, such as the one that the kernels fell back to torch."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield from trials.run(topology, device)
    for message in dict.fromkeys(str(each.message) for each in caught if each.category is UserWarning):
        yield Finding("note", "warning", message)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
