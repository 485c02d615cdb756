"""A projection, not a measurement: `lightning-demo plan` for large models on nodes of eight H100s."""

from lightning_demo.cli import assumptions, forecast, models
from lightning_demo.cli.forecast import Cluster
from lightning_demo.cli.quantities import parameters
from lightning_demo.options import DeMoOptions, MTDAOOptions
from lightning_demo.units import show_seconds

GPUS, TOKENS, FLOPS = 8, 16_384, 400e12  # a node's GPUs; each one's tokens a step, and its useful rate in bf16
ROUND_TRIP = 0.001
MODELS, NODES, GIGABITS = ("1B", "7B", "70B"), (2, 8, 64), (1, 10, 100)


def main() -> None:
    print("| Model (a step alone) | Nodes | " + " | ".join(f"{rate} Gbit/s" for rate in GIGABITS) + " |")
    print("|---" * (2 + len(GIGABITS)) + "|")
    for name in MODELS:
        count = parameters(name)
        params, step_time = models.cast(models.from_count(count), "bf16"), 6 * count * TOKENS / FLOPS
        for nodes in NODES:
            cells = []
            for rate in GIGABITS:
                cluster = Cluster(nodes, GPUS, rate * 1e9, ROUND_TRIP, step_time, "cuda")
                ddp = forecast.ddp(params, cluster)
                demo = forecast.demo(params, cluster, DeMoOptions(topk=assumptions.USUAL_TOPK))[0]
                ours = demo, forecast.mtdao(params, cluster, MTDAOOptions())[0]
                cells.append(
                    " / ".join([show_seconds(ddp.seconds), *(f"{ddp.seconds / e.seconds:.1f}×" for e in ours)])
                )
            model = f"{name} ({show_seconds(step_time)})" if nodes == NODES[0] else ""
            print(f"| {model} | {nodes} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
