"""The doctor's checks on a launched job. Every rank comes to the same findings, unless one of them fails."""

import os
import warnings
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

# Imported after the process group is made, this module keeps gloo's threads alive, and they abort the exit.
import torch.distributed.nn.functional

from lightning_demo.cli import installation, sites, trials
from lightning_demo.cli.findings import Finding, verdict
from lightning_demo.cli.quantities import BadInput
from lightning_demo.distributed import context
from lightning_demo.distributed.communicator import Communicator
from lightning_demo.distributed.topology import Topology
from lightning_demo.optim.hardware import Hardware, why_ranks_would_part
from lightning_demo.options import DeMoOptions, MTDAOOptions, Options
from lightning_demo.options.job import JobOptions
from lightning_demo.sync.link import measure_link

_CONFIGURATIONS: dict[str, Options] = {
    "DeMo": DeMoOptions(),
    "DeMo with fused=False": DeMoOptions(fused=False),
    "DeMo with the paper's rules or a transform": DeMoOptions(update="sign"),
    "MT-DAO": MTDAOOptions(),
    "MT-DAO with wire='compressed'": MTDAOOptions(wire="compressed"),
}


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
        yield from _merge([[Finding(*each) for each in theirs] for theirs in Communicator().all_gather_object(own)])
        topology = context.join(local_rank, options, {})
        hardware = [Hardware(*each) for each in topology.world.all_gather_object(Hardware.of(device))]
        yield _check_ranks(topology, hardware)
        yield from _check_hardware(hardware)
        yield from _check_links(topology, device)
        yield from _try_methods(topology, device, fused=not why_ranks_would_part(DeMoOptions(), hardware))
    except Exception as error:
        ours = context.current()
        if ours is not None:
            ours.watchdog.report(error)  # or the others would wait for this rank
        yield Finding("FAIL", f"rank {Communicator().rank}", f"{type(error).__name__}: {_first_line(error)}")
    else:
        context.leave()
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


def _check_ranks(topology: Topology, hardware: list[Hardware]) -> Finding:
    differences = topology.world.differences(installation.versions())
    names = " and ".join(dict.fromkeys(each.name for each in hardware))
    return verdict(
        "ranks",
        differences and f"{differences}. The ranks must compute the same bits, so install the same versions.",
        f"{topology.workers} workers of {topology.intra_node.size}, on {names} with {dist.get_backend()}",
    )


def _check_hardware(hardware: list[Hardware]) -> Iterator[Finding]:
    """What a job would refuse at set-up, in the job's own words."""
    if len(set(hardware)) == 1:
        return
    refusals = {name: why_ranks_would_part(options, hardware) for name, options in _CONFIGURATIONS.items()}
    accepted = [name for name, refusal in refusals.items() if not refusal]
    if not accepted:
        yield Finding("FAIL", "mixed devices", refusals["MT-DAO"])
        return
    yield Finding("ok", "mixed devices", f"the ranks stay in step under: {'; '.join(accepted)}")
    for name, refusal in refusals.items():
        if refusal:
            yield Finding("note", "mixed devices", f"A job is refused under {name}. {refusal}")


def _check_links(topology: Topology, device: torch.device) -> Iterator[Finding]:
    link, ours = measure_link(topology, device).link, context.current()
    assert ours is not None
    started = os.environ.get("SLURM_STEP_NUM_NODES", "")
    if started.isdecimal() and int(started) > ours.nodes:
        cause = f"srun started {started} nodes, but this job has only {ours.nodes}, so not every link was tested."
        yield Finding("FAIL", "link", f"{cause} Give torchrun --nnodes {started}, and one endpoint for all of them.")
        return
    if ours.nodes == 1:
        yield Finding("ok", "link", f"within one node, so no network was tested: {sites.link_flags(link)}")
        return
    yield Finding("ok", "link", f"the slowest between neighbouring workers, as plan takes it: {sites.link_flags(link)}")
    # Two nodes have one link, and unequal nodes have several workers each.
    if topology.workers == ours.nodes > 2:
        found = sites.find_sites(ours.nodes, lambda *pair: measure_link(topology, device, path=pair).link)
        if found is not None:
            yield sites.describe(found, topology.intra_node.size)


def _try_methods(topology: Topology, device: torch.device, fused: bool) -> Iterator[Finding]:
    """A warning is a finding too, such as the one that the kernels fell back to torch."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield from trials.run(topology, device, fused)
    for message in dict.fromkeys(str(each.message) for each in caught if each.category is UserWarning):
        yield Finding("note", "warning", message)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
