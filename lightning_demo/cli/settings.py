"""Advice as settings to paste, for Lightning and for Accelerate."""

from lightning_demo.cli.advice import Advice
from lightning_demo.cli.forecast import Cluster

_STRATEGIES = {"demo": "DeMoStrategy", "mtdao": "MTDAOStrategy"}


def settings(advice: Advice, cluster: Cluster) -> str:
    return "\n".join([*_lightning(advice, cluster), "", *_accelerate(advice, cluster)])


def _lightning(advice: Advice, cluster: Cluster) -> list[str]:
    method = advice.best.forecast.method
    if method == "ddp":
        preamble, strategy = [], '"ddp"'
    elif method in _STRATEGIES:
        keywords = ", ".join(f"{name}={value}" for name, value in advice.options.items())
        preamble, strategy = [f"from lightning_demo import {_STRATEGIES[method]}"], f"{_STRATEGIES[method]}({keywords})"
    else:
        hybrid = f', sharding_strategy="HYBRID_SHARD", device_mesh=({cluster.workers}, {cluster.worker_ranks})'
        strategy = "strategy"
        preamble = [
            "from lightning.pytorch.strategies import FSDPStrategy",
            "from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy",
            f"strategy = FSDPStrategy(auto_wrap_policy=size_based_auto_wrap_policy{hybrid * (method == 'hsdp')})",
        ]
    devices = f'accelerator="{cluster.device}", devices={cluster.ranks}, num_nodes={cluster.nodes}'
    trainer = f"trainer = Trainer(strategy={strategy}, {devices})"
    return ["# Lightning", "from lightning import Trainer", *preamble, trainer]


def _accelerate(advice: Advice, cluster: Cluster) -> list[str]:
    method = advice.best.forecast.method
    kind = "FSDP" if method in ("fsdp", "hsdp") else "MULTI_GPU" if cluster.device == "cuda" else "MULTI_CPU"
    lines = [
        "# Accelerate's config file",
        f"distributed_type: {kind}",
        f"num_machines: {cluster.nodes}",
        f"num_processes: {cluster.nodes * cluster.ranks}",
    ]
    if method in _STRATEGIES:
        block = {"method": method, **advice.options}
        lines += ["demo_config:", *(f"  {name}: {str(value).lower()}" for name, value in block.items())]
    if kind == "FSDP":
        lines += [
            "fsdp_config:",
            "  fsdp_version: 2",
            "  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP",
            "  fsdp_reshard_after_forward: true",
        ]
    if method == "hsdp":
        lines += [
            "parallelism_config:",
            f"  parallelism_config_dp_replicate_size: {cluster.workers}",
            f"  parallelism_config_dp_shard_size: {cluster.worker_ranks}",
        ]
    return lines
