"""``lightning-demo plan``: the forecasts, and the settings that they speak for."""

import json
from argparse import Namespace
from collections.abc import Mapping, Sequence
from math import inf
from pathlib import Path
from typing import Any

from lightning_demo.cli import models
from lightning_demo.cli.forecast import Cluster, Forecast, forecast
from lightning_demo.cli.memory import USABLE_SHARE, Memory, memory_of
from lightning_demo.cli.quantities import BadInput
from lightning_demo.methods.mtdao.rules import TYPICAL_PERIOD
from lightning_demo.options import DeMoOptions, MTDAOOptions
from lightning_demo.options.job import METHODS
from lightning_demo.sync.two_hops import takes_two_hops
from lightning_demo.units import show_bandwidth, show_bytes, show_count, show_seconds

# The steps that a method is assumed to need for DDP's loss, as a multiple of DDP's, on few nodes and on more.
# On the loss suite's transformer, 9% more steps make up for each 1% of loss. These allow for 1% under DeMo, for 1.2%
# and 9.1% under MT-DAO (at a fixed period of 32, so cautious), and for a further 2.1% and 2.3% with overlap.
_FEW_NODES, _STEPS_NEEDED = 4, {"ddp": (1.0, 1.0), "demo": (1.1, 1.1), "mtdao": (1.2, 2.2)}
_STEPS_WITH_OVERLAP = {"demo": 1.2, "mtdao": 1.3}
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
    if args.model:
        params = models.from_config(args.model)
    else:
        params = models.from_count(args.params) if args.params else models.from_checkpoint(Path(args.checkpoint))
    if args.dtype:
        params = models.cast(params, args.dtype)
    cluster = Cluster(args.nodes, args.gpus_per_node, args.bandwidth, args.latency, args.step_time, args.device)
    forecasts = forecast(params, cluster, demo, mtdao)

    capacity = args.gpu_memory if args.device == "cuda" else inf
    memories = {each: memory_of(each.method, each.overlap, params, cluster.ranks) for each in forecasts}
    # DDP has no sharded form that keeps within a node.
    fitting = [
        each
        for each, needed in memories.items()
        if needed.fits(capacity) and not (each.method == "ddp" and needed.needs_shard(capacity))
    ]
    best = min(fitting, key=lambda each: each.seconds * _steps_needed(each, cluster.nodes), default=None)
    options: dict[str, Any] = {}
    if best is not None and best.method != "ddp":
        options = {"topk": demo.topk} if best.method == "demo" else {"sync_every": mtdao.sync_every}
        options = {name: value for name, value in options.items() if value is not None}
        options |= {
            name: True
            for name, is_on in (("overlap", best.overlap), ("shard", memories[best].needs_shard(capacity)))
            if is_on
        }

    count, size = sum(param.numel() for param in params), sum(param.nbytes for param in params)
    if args.json:
        rows = [_as_json(each, memories[each], each in fitting, cluster, args.price) for each in forecasts]
        advice = best and {"method": best.method, "options": options}
        print(
            json.dumps({"parameters": count, "cluster": vars(cluster), "predictions": rows, "advice": advice}, indent=2)
        )
        return 0
    print(
        f"{show_count(count)} parameters ({show_bytes(size)}) on {cluster.nodes} nodes of {cluster.ranks},"
        f" {show_bandwidth(cluster.bandwidth)}, a round trip of {show_seconds(cluster.latency)},"
        f" {show_seconds(cluster.step_time)} a step alone.\n"
    )
    print(_table(forecasts, cluster, args.price), end="\n\n")
    if best is None:
        print(_explain_no_fit(min(map(min, memories.values())), capacity))
    else:
        print(
            _advise_ddp(cluster) if best.method == "ddp" else _advise(best, options, cluster, memories[best], capacity)
        )
    return 0


def _steps_needed(each: Forecast, nodes: int) -> float:
    return _STEPS_NEEDED[each.method][nodes > _FEW_NODES] * (_STEPS_WITH_OVERLAP[each.method] if each.overlap else 1)


def _takes_two_hops(each: Forecast, cluster: Cluster) -> bool:
    return each.method == "demo" and takes_two_hops("auto", cluster.nodes)


def _cost(each: Forecast, cluster: Cluster, price: float) -> float:
    """Of 1000 steps."""
    return 1000 * each.seconds / 3600 * cluster.nodes * price


def _as_json(each: Forecast, memory: Memory, fits: bool, cluster: Cluster, price: float | None) -> dict[str, Any]:
    return {
        **{"method": each.method, "overlap": each.overlap, "sent_bytes": each.sent_bytes},
        "two_hops": _takes_two_hops(each, cluster),
        **{
            "wait_seconds": each.waiting,
            "step_seconds": each.seconds,
            "steps_needed": _steps_needed(each, cluster.nodes),
        },
        **{"gpu_bytes": memory.whole, "gpu_bytes_sharded": memory.sharded, "fits": fits},
        "cost_of_1000_steps": None if price is None else _cost(each, cluster, price),
    }


def _explain_no_fit(least: float, capacity: float) -> str:
    return (
        "The model does not fit. Even with `shard`, its weights, gradients and optimizer state take"
        f" {show_bytes(least)} on each GPU, and may take {USABLE_SHARE:.0%} of its {show_bytes(capacity)}. Every node"
        " must hold the whole model, so more nodes do not help. Use larger GPUs, or train an adapter."
    )


def title(each: Forecast) -> str:
    return "DDP" if each.method == "ddp" else METHODS[each.method].title + ", overlap" * each.overlap


def _table(forecasts: Sequence[Forecast], cluster: Cluster, price: float | None) -> str:
    rows = [
        ["Predicted, a step", "a node sends", "waits", "takes", "speed-up", *["cost of 1000"] * (price is not None)]
    ]
    for each in forecasts:
        times = show_seconds(each.waiting), show_seconds(each.seconds)
        rows.append([title(each), show_bytes(each.sent_bytes), *times, f"{forecasts[0].seconds / each.seconds:.2f}x"])
        rows[-1] += [] if price is None else [f"{_cost(each, cluster, price):,.2f}"]
    return "\n".join(f"{name:<18}" + "".join(f"{cell:>14}" for cell in cells) for name, *cells in rows)


def _advise_ddp(cluster: Cluster) -> str:
    verdict = "Keep DDP: on this link no method gains enough time to pay for the extra steps that it may need."
    return "\n".join([verdict, "", *_python('"ddp"', cluster), "", *_yaml(cluster)])


def _advise(best: Forecast, options: Mapping[str, Any], cluster: Cluster, memory: Memory, capacity: float) -> str:
    lines = [f"Use {title(best)}. Allowing for the extra steps that each method may need, it finishes first."]
    if "shard" in options:
        lines.append(
            f"It needs `shard`, with which the weights, gradients and state take {show_bytes(memory.sharded)} of each"
            f" GPU's {show_bytes(capacity)}."
        )
    if _takes_two_hops(best, cluster):
        lines.append(
            "On this many nodes its packets travel in two hops, so each node must be able to reach every other."
        )
    if best.overlap:
        lines.append(
            f"Overlap costs some loss, which is allowed for as {_STEPS_WITH_OVERLAP[best.method] - 1:.0%} more steps."
        )
    if best.waiting > best.computing:
        lines.append(
            f"It still waits for most of a step. Try a larger batch, or {_LEVERS[best.method]} at a cost in loss."
        )
    if best.method == "mtdao" and "sync_every" not in options:
        lines.append(
            f"This assumes a period of {TYPICAL_PERIOD}. The real one is measured, and falls as far as 1 where a longer"
            " one would cost loss. A short run logs it as mtdao/period."
        )
    elif best.method == "mtdao" and cluster.nodes > 2:
        lines.append("With a fixed period it can learn far worse on many nodes with small batches. Compare with DDP.")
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
