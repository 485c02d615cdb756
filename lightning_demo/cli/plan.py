"""``lightning-demo plan``: the forecasts, and the settings that they speak for."""

import json
from argparse import Namespace
from math import inf
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_demo.cli import explanation, models
from lightning_demo.cli.advice import Candidate, Planner
from lightning_demo.cli.forecast import Cluster
from lightning_demo.cli.quantities import BadInput
from lightning_demo.cli.settings import settings
from lightning_demo.options import DeMoOptions, MTDAOOptions
from lightning_demo.sync.two_hops import takes_two_hops
from lightning_demo.units import show_bytes, show_count

_MOST_RANKS_OF_A_SITE = 4096  # each has its share of the packet worked out


def plan(args: Namespace) -> int:
    cluster = _cluster(args)
    try:
        demo = DeMoOptions.from_keywords({"topk": args.topk})
        mtdao = MTDAOOptions.from_keywords({"sync_every": args.sync_every})
    except ValueError as error:
        raise BadInput(str(error)) from None
    params = _parameters(args)
    planner = Planner(params, cluster, args.gpu_memory if args.device == "cuda" else inf, demo, mtdao)
    advice, count = planner.advise(), sum(param.numel() for param in params)
    if args.json:
        predictions = [_as_json(each, planner, args) for each in planner.candidates]
        advised = advice and {"method": advice.best.forecast.method, "options": advice.options}
        found = {"parameters": count, "cluster": vars(cluster), "predictions": predictions, "advice": advised}
        print(json.dumps(found, indent=2))
        return 0
    size = show_bytes(sum(param.nbytes for param in params))
    paragraphs = [
        f"{show_count(count)} parameters ({size}) on {explanation.describe_cluster(cluster)}.",
        explanation.table(planner, args.price),
        "\n".join(explanation.assumed(planner)),
        "\n".join(explanation.advise(planner, advice, args.disk_speed / 8)),
        *([] if advice is None else [settings(advice, cluster)]),
    ]
    print("\n\n".join(paragraphs))
    return 0


def _cluster(args: Namespace) -> Cluster:
    if args.nodes < 2:
        raise BadInput("--nodes must be 2 or more. A single node has no slow link, so use DDP there.")
    if not args.step_time:
        raise BadInput("--step-time must be above 0. Time a step of your model on one node.")
    if args.inner_bandwidth and not args.sites:
        raise BadInput("--inner-bandwidth is that within a site, so it needs --sites. Give a node's with --bandwidth.")
    if args.sites == 1:
        raise BadInput("--sites must be 2 or more. For nodes that all have the same kind of link, leave it out.")
    if args.sites and args.nodes % args.sites:
        raise BadInput(
            f"{args.nodes} nodes do not make {args.sites} equal sites, and workers must be of one size. --nodes counts"
            " those of all sites together."
        )
    if args.sites and args.nodes // args.sites * args.gpus_per_node > _MOST_RANKS_OF_A_SITE:
        raise BadInput(f"plan takes sites of at most {_MOST_RANKS_OF_A_SITE} ranks.")
    return Cluster(
        nodes=args.nodes,
        ranks=args.gpus_per_node,
        bandwidth=args.bandwidth,
        latency=args.latency,
        step_time=args.step_time,
        device=args.device,
        sites=args.sites,
        inner_bandwidth=args.inner_bandwidth,
    )


def _parameters(args: Namespace) -> list[Tensor]:
    if args.model:
        params = models.from_config(args.model)
    else:
        params = models.from_count(args.params) if args.params else models.from_checkpoint(Path(args.checkpoint))
    return models.cast(params, args.dtype) if args.dtype else params


def _as_json(candidate: Candidate, planner: Planner, args: Namespace) -> dict[str, Any]:
    each, cluster = candidate.forecast, planner.cluster
    return {
        "method": each.method,
        "overlap": each.overlap,
        "topk": candidate.topk,
        "shard": candidate.is_sharded,
        "two_hops": each.method == "demo" and takes_two_hops("auto", cluster.workers),
        "sent_bytes": each.sent_bytes,
        "wait_seconds": each.waiting,
        "step_seconds": each.seconds,
        "steps_needed": candidate.steps_needed,
        "gpu_bytes": planner.sizes.on_each_gpu(each.method, each.overlap, is_sharded=each.method == "hsdp"),
        "gpu_bytes_sharded": planner.sizes.on_each_gpu(each.method, each.overlap, is_sharded=True),
        "fits": candidate.fits,
        "checkpoint_bytes": candidate.checkpoint.total_bytes,
        "save_seconds": 8 * candidate.checkpoint.node_bytes / args.disk_speed,
        "cost_of_1000_steps": None if args.price is None else cluster.cost_of(1000 * each.seconds, args.price),
    }
