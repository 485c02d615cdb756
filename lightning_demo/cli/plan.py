"""``lightning-demo plan``: the forecasts, and the settings that they speak for."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_demo.cli import models
from lightning_demo.cli.forecast import Cluster, Forecast, forecast
from lightning_demo.cli.quantities import BadInput, show_bandwidth, show_bytes, show_count, show_seconds
from lightning_demo.options import DeMoOptions, MTDAOOptions
from lightning_demo.options.job import METHODS

# The steps that a method is assumed to need for DDP's loss, as a multiple of DDP's, without and with overlap.
_STEPS_NEEDED = {"ddp": (1.0, 1.0), "demo": (1.1, 1.6), "mtdao": (1.4, 1.5)}
_STRATEGIES = {"demo": "DeMoStrategy", "mtdao": "MTDAOStrategy"}
_LEVERS = {"demo": "a smaller --topk", "mtdao": "a larger --sync-every"}


def plan(args: Namespace) -> int:
    if args.nodes < 2:
        raise BadInput("--nodes must be 2 or more. A single node has no slow link, so use DDP there.")
    if not args.step_time:
        raise BadInput("--step-time must be above 0. Time a step of your model on one node.")
    given: dict[str, dict[str, Any]] = {"demo": {"topk": args.topk}, "mtdao": {"sync_every": args.sync_every}}
    try:
        demo, mtdao = DeMoOptions.from_keywords(given["demo"]), MTDAOOptions.from_keywords(given["mtdao"])
    except ValueError as error:
        raise BadInput(str(error)) from None
    params = models.from_count(args.params) if args.params else models.from_checkpoint(Path(args.checkpoint))
    if args.dtype:
        params = models.cast(params, args.dtype)
    cluster = Cluster(args.nodes, args.gpus_per_node, args.bandwidth, args.latency, args.step_time, args.device)
    forecasts = forecast(params, cluster, demo, mtdao)

    count, size = sum(param.numel() for param in params), sum(param.nbytes for param in params)
    print(
        f"{show_count(count)} parameters ({show_bytes(size)}) on {cluster.nodes} nodes of {cluster.ranks},"
        f" {show_bandwidth(cluster.bandwidth)}, a round trip of {show_seconds(cluster.latency)},"
        f" {show_seconds(cluster.step_time)} a step alone.\n"
    )
    print(_table(forecasts), end="\n\n")
    best = min(forecasts, key=lambda each: each.seconds * _STEPS_NEEDED[each.method][each.overlap])
    if best.method == "ddp":
        print(_advise_ddp(cluster))
    else:
        options = {"demo": {"topk": demo.topk}, "mtdao": {"sync_every": mtdao.sync_every}}[best.method]
        print(_advise(best, options | ({"overlap": True} if best.overlap else {}), cluster))
    return 0


def title(each: Forecast) -> str:
    return "DDP" if each.method == "ddp" else METHODS[each.method].title + ", overlap" * each.overlap


def _table(forecasts: Sequence[Forecast]) -> str:
    rows = [("Predicted, a step", "a node sends", "waits", "takes", "speed-up")]
    for each in forecasts:
        times = show_seconds(each.waiting), show_seconds(each.seconds)
        rows.append((title(each), show_bytes(each.sent_bytes), *times, f"{forecasts[0].seconds / each.seconds:.2f}x"))
    return "\n".join(f"{name:<18}" + "".join(f"{cell:>14}" for cell in cells) for name, *cells in rows)


def _advise_ddp(cluster: Cluster) -> str:
    verdict = "Keep DDP: on this link no method gains enough time to pay for the extra steps that it may need."
    return "\n".join([verdict, "", *_python('"ddp"', cluster), "", *_yaml(cluster)])


def _advise(best: Forecast, options: Mapping[str, Any], cluster: Cluster) -> str:
    lines = [f"Use {title(best)}. Allowing for the extra steps that each method may need, it finishes first."]
    if best.waiting > best.computing:
        lines.append(
            f"It still waits for most of a step. Try a larger batch, or {_LEVERS[best.method]} at a cost in loss."
        )
    if best.method == "mtdao" and cluster.nodes > 2:
        lines.append('It can learn far worse on many nodes with small batches. Compare with DDP, and try base="muon".')
    strategy, keywords = _STRATEGIES[best.method], ", ".join(f"{name}={value}" for name, value in options.items())
    lines += ["", *_python(f"{strategy}({keywords})", cluster, f"from lightning_demo import {strategy}")]
    block = [f"  {name}: {str(value).lower()}" for name, value in {"method": best.method, **options}.items()]
    return "\n".join([*lines, "", *_yaml(cluster), "demo_config:", *block])


def _python(strategy: str, cluster: Cluster, *imports: str) -> list[str]:
    devices = f'accelerator="{cluster.device}", devices={cluster.ranks}, num_nodes={cluster.nodes}'
    return [
        "# Lightning",
        "from lightning import Trainer",
        *imports,
        f"trainer = Trainer(strategy={strategy}, {devices})",
    ]


def _yaml(cluster: Cluster) -> list[str]:
    return [
        "# Accelerate's config file",
        f"distributed_type: MULTI_{'GPU' if cluster.device == 'cuda' else 'CPU'}",
        f"num_machines: {cluster.nodes}",
        f"num_processes: {cluster.nodes * cluster.ranks}",
    ]
