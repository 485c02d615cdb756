"""``plan``'s predictions and advice in words."""

from collections.abc import Iterator

from lightning_demo.cli import assumptions
from lightning_demo.cli.advice import Advice, Candidate, Planner
from lightning_demo.cli.forecast import Cluster, Forecast
from lightning_demo.cli.sizes import USABLE_SHARE
from lightning_demo.methods.demo.rules import TOPKS
from lightning_demo.options.job import METHODS
from lightning_demo.sync.two_hops import takes_two_hops
from lightning_demo.units import show_bandwidth, show_bytes, show_money, show_seconds


def title(each: Forecast) -> str:
    name = METHODS[each.method].title if each.method in METHODS else each.method.upper()
    return name + ", overlap" * each.overlap


def describe_cluster(cluster: Cluster) -> str:
    link = f"{show_bandwidth(cluster.bandwidth)}, a round trip of {show_seconds(cluster.latency)}"
    nodes, step = f"{cluster.nodes} nodes of {cluster.ranks}", f"{show_seconds(cluster.step_time)} a step"
    if not cluster.sites:
        return f"{nodes}, {link}, {step} alone"
    inner = f" {show_bandwidth(cluster.inner_bandwidth)} inside," if cluster.inner_bandwidth else ""
    alone = "node" if cluster.inner_bandwidth else "site"
    return f"{nodes} in {cluster.sites} sites joined by {link},{inner} {step} on one {alone} alone"


def table(planner: Planner, price: float | None) -> str:
    cluster, has_gpus = planner.cluster, planner.cluster.device == "cuda"
    head = ["Predicted, a step", f"a {_worker(cluster)} sends", "waits", "takes", "speed-up"]
    rows = [head + ["cost of 1000"] * (price is not None) + ["a GPU holds"] * has_gpus]
    for candidate in planner.candidates:
        each, has_risen = candidate.forecast, not planner.demo.topk and candidate.topk not in (None, TOPKS[0])
        row = [title(each) + f", topk={candidate.topk}" * has_risen, show_bytes(each.sent_bytes)]
        row += [show_seconds(each.waiting), show_seconds(each.seconds)]
        row += [f"{planner.baseline.forecast.seconds / each.seconds:.2f}x"]
        row += [] if price is None else [show_money(cluster.cost_of(1000 * each.seconds, price))]
        rows.append(row + [show_bytes(candidate.gpu_bytes)] * has_gpus)
    notes = ["", *("" if each.fits else "  does not fit" for each in planner.candidates)]
    lines = (f"{name:<18}" + "".join(f"{cell:>14}" for cell in cells) for name, *cells in rows)
    return "\n".join(line + note for line, note in zip(lines, notes, strict=True))


def assumed(planner: Planner) -> Iterator[str]:
    yield f"The speed-up is over {title(planner.baseline.forecast)}."
    if not planner.demo.topk:
        yield (
            f"DeMo starts at topk={TOPKS[0]}, and raises it while a run needs that. Most measured runs ended at"
            f" {assumptions.USUAL_TOPK}, so the advice allows for it. At the most, {TOPKS[-1]}, a step takes"
            f" {show_seconds(planner.slowest_demo.forecast.seconds)}."
        )
    if not planner.mtdao.sync_every:
        yield (
            f"MT-DAO measures its own period. This assumes {assumptions.USUAL_PERIOD}, as in measured runs of up to"
            " 2000 steps. In a longer run it can grow."
        )


def advise(planner: Planner, advice: Advice | None, disk_speed: float) -> Iterator[str]:
    if advice is None:
        least = min(each.gpu_bytes for each in planner.candidates)
        yield (
            f"The model does not fit. Even under FSDP, its weights, gradients and optimizer state take"
            f" {show_bytes(least)} on each GPU, and {_limit(planner)}. Use more or larger GPUs, or train an adapter."
        )
        return
    yield from _for_a_method(planner, advice) if advice.best.is_ours else _for_a_baseline(planner, advice.best)
    yield from _saving(planner, advice.best, disk_speed)


def _for_a_baseline(planner: Planner, best: Candidate) -> Iterator[str]:
    ddp, ours, name = planner.baselines[0], [each for each in planner.candidates if each.is_ours], title(best.forecast)
    if any(each.fits for each in ours):
        yield (
            f"{'Keep' if best is ddp else 'Use'} {name}. You do not need lightning-demo: on this link, neither method"
            " gains enough time to pay for the extra steps that it may need."
        )
    else:
        yield (
            f"Use {name}. The model does not fit under either method, which needs a whole copy in each"
            f" {_worker(planner.cluster)}: that takes {show_bytes(min(each.gpu_bytes for each in ours))} on each GPU,"
            f" and {_limit(planner)}. Larger GPUs or an adapter would change that."
        )
    if not ddp.fits:
        yield f"DDP would need {show_bytes(ddp.gpu_bytes)} on each GPU, and {_limit(planner)}."


def _for_a_method(planner: Planner, advice: Advice) -> Iterator[str]:
    best, cluster, baseline = advice.best, planner.cluster, planner.baseline
    each, worker = best.forecast, _worker(cluster)
    yield (
        f"Use {title(each)}. Allowing for {best.steps_needed - 1:.0%} more steps to reach the same loss, it is"
        f" {baseline.time_to_loss / best.time_to_loss:.2f} times as fast as {title(baseline.forecast)}."
    )
    if cluster.sites:
        yield (
            f"It needs ranks_per_worker={cluster.worker_ranks}, which makes each site one worker. Number the nodes site"
            " by site."
        )
    if best.is_sharded:
        yield (
            f"It needs `shard`, with which the weights, gradients and state take {show_bytes(best.gpu_bytes)} of each"
            f" GPU's {show_bytes(planner.capacity)}."
        )
    if each.waiting > each.computing:
        yield f"It still waits for most of a step. Try a larger batch, or {_lever(each, cluster)} at a cost in loss."
    if each.method == "mtdao":
        if planner.mtdao.sync_every and cluster.workers > 2:
            yield "With a fixed period it can learn far worse on many nodes with small batches. Compare with DDP."
        return
    if takes_two_hops("auto", cluster.workers):
        yield f"On this many {worker}s its packets travel in two hops, so each must be able to reach every other."
    yield from _on_topk(planner, advice)


def _on_topk(planner: Planner, advice: Advice) -> Iterator[str]:
    given, larger = planner.demo.topk, advice.with_more_bytes
    if larger is not None and larger.topk is not None:
        yield (
            f"The link has room to spare, so spend it on a lower loss: with topk={larger.topk}, a step takes only"
            f" {show_seconds(larger.forecast.seconds)}. On the measured tasks, that lowered the default's loss by a"
            f" median of {assumptions.GAIN_OF_TOPK[larger.topk]:.1%}."
        )
        if not given and "topk" not in advice.options:
            yield f"Set it if a short run stays at {TOPKS[0]}, which it logs as demo/topk. A fixed topk does not rise."
    if given and given < assumptions.USUAL_TOPK:
        yield "A fixed topk does not rise, and a run that needs a larger one can learn far worse. Compare with DDP."
    if given and given > TOPKS[-1] and planner.cluster.device == "cuda":
        yield f"The GPU kernels take a topk of at most {TOPKS[-1]}, so a step will be slower than predicted."
    if advice.best.forecast.overlap and not given:
        seconds = show_seconds(planner.cautious.forecast.seconds)
        yield f"Overlap pauses while the run needs a larger topk, and a step then takes {seconds}."


def _lever(each: Forecast, cluster: Cluster) -> str:
    if each.method == "mtdao":
        return "a larger --sync-every"
    is_narrow = 8 * each.sent_bytes / cluster.bandwidth > cluster.latency
    return "a smaller --topk" if is_narrow else "MT-DAO with a fixed --sync-every"


def _saving(planner: Planner, best: Candidate, disk_speed: float) -> Iterator[str]:
    total, by_a_node = best.checkpoint
    parts = ", with each rank's state in a file of its own" * best.is_ours
    yield (
        f"A checkpoint takes {show_bytes(total)}{parts}. A node writes up to {show_bytes(by_a_node)} of it, so a save"
        f" takes {show_seconds(by_a_node / disk_speed)} at {show_bytes(disk_speed)}/s."
    )
    if best.is_ours and not best.is_sharded and planner.cluster.worker_ranks > 1:
        total, by_a_node = planner.sizes.checkpoint(best.forecast.method, is_sharded=True)
        yield f"With `shard`, that would be {show_bytes(total)} and {show_seconds(by_a_node / disk_speed)}."


def _limit(planner: Planner) -> str:
    return f"{show_bytes(USABLE_SHARE * planner.capacity)} of its {show_bytes(planner.capacity)} can be spared for that"


def _worker(cluster: Cluster) -> str:
    return "site" if cluster.sites else "node"
