"""How the time and memory of decoding grow with the workers and with the parameters.

Each simulated worker's packet comes from gradients of its own. The time covers decoding, the inverse transform and the
update. Scratch is the most that this allocates, beyond the packets and the weights.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from models import GPT2_LAYER, MODELS, Shapes, with_gradients
from step_time import cpu_seconds, queued_seconds

from lightning_demo.optim.demo.compress import Recipe
from lightning_demo.optim.demo.fused import choose_stages
from lightning_demo.optim.demo.layout import Layout
from lightning_demo.optim.demo.rules import Rule
from lightning_demo.optim.demo.state import Buffers
from lightning_demo.options import DeMoOptions

ROUNDS = 5
TIMERS = {"cpu": cpu_seconds, "cuda": queued_seconds}


def scratch_bytes(work: Callable[[], None], device: str) -> int:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


@torch.no_grad()
def measure(shapes: Shapes, workers: int, device: str) -> tuple[float, int, int]:
    """Seconds, bytes received, and bytes of scratch."""
    rule, params = Rule(DeMoOptions()), with_gradients(shapes, device)
    layout = Layout([(index, 0, param) for index, param in enumerate(params)], rule.options)
    stages = choose_stages(layout, rule, lambda verdict: [verdict])
    buffers = Buffers(layout, rule, {slot.param: {} for slot in layout.slots})
    conditioning = rule.conditioning({})
    bodies = torch.zeros(workers, layout.body_bytes, dtype=torch.uint8, device=device)
    for number, body in enumerate(bodies, start=1):
        recipes = [Recipe(slot.param.grad.normal_(), conditioning, number) for slot in layout.slots]
        stages.compress(body, buffers, recipes, stages.all_finite(recipes), step=0)

    rates = torch.full((len(layout.slots), 2), 1e-3, device=device)
    update, seconds = partial(stages.update, bodies, rates, step=0), TIMERS[device]
    time = statistics.median(seconds(update) for _ in range(ROUNDS))
    return time, bodies.nbytes, scratch_bytes(update, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--quick", action="store_true", help="A tiny model, to see that it runs.")
    args = parser.parse_args()
    torch.set_num_threads(1)
    shapes = MODELS["tiny"] if args.quick else MODELS["124M"] if args.device == "cuda" else GPT2_LAYER
    first = None
    for copies, workers in [(1, 8), (1, 80), (10, 8)]:
        time, received, scratch = measure(shapes * copies, workers, args.device)
        first = first or (time, received)
        parameters = copies * sum(torch.Size(shape).numel() for shape in shapes)
        print(
            f"{parameters / 1e6:6.1f}M parameters, {workers:2} workers: {received / 1e6:6.1f} MB received"
            f" ({received / first[1]:4.1f}x), {1000 * time:7.2f} ms ({time / first[0]:4.1f}x),"
            f" scratch {scratch / 1e6:.2f} MB"
        )


if __name__ == "__main__":
    main()
