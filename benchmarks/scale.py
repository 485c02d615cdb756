"""How the time and memory of decoding grow with the workers and with the parameters.

The time covers all that follows a worker's own compression: an owner's sums, decoding, and the update. Scratch is the
most that this allocates.
"""

import argparse
import statistics
from collections.abc import Callable
from itertools import accumulate
from unittest import mock

import torch
from models import GPT2_LAYER, MODELS, Shapes, with_gradients
from step_time import SETTLING_ROUNDS, cpu_seconds, demo, queued_seconds

from lightning_demo.sync.engine import engine_of

CASES = [(1, 8), (1, 80), (10, 8)]  # copies of the model, and workers
ROUNDS = 9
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


def prepare(shapes: Shapes, workers: int, device: str) -> tuple[Callable[[], None], int]:
    """The second half of a step, and the bytes that it receives."""
    params = with_gradients(shapes, device)
    optimizer = demo(workers)(params)
    engine = engine_of(optimizer)
    with mock.patch.object(engine._packets, "_start_exchange", wraps=engine._packets._start_exchange) as send:
        for _ in range(SETTLING_ROUNDS[device]):
            for param in params:
                param.grad.normal_()
            optimizer.step()

    def second_half() -> None:
        engine = engine_of(optimizer)  # which would not keep the optimizer alive
        packets, plan = engine._packets, engine._space.plan
        headers, bodies = packets._receive(packets._start_exchange(*send.call_args.args))
        packets._update(plan, bodies, plan.rates_to_apply(headers), step=0, overwritten=None)

    return second_half, round(engine.profile().sent_bytes)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--quick", action="store_true", help="A tiny model, to see that it runs.")
    args = parser.parse_args()
    torch.set_num_threads(1)
    shapes = MODELS["tiny"] if args.quick else MODELS["124M"] if args.device == "cuda" else GPT2_LAYER
    updates, sizes = zip(*(prepare(shapes * copies, workers, args.device) for copies, workers in CASES), strict=True)
    # The cases take turns, so that a machine's drift cancels out.
    rounds = [[TIMERS[args.device](update) for update in updates] for _ in range(1 if args.quick else ROUNDS)]
    times = [statistics.median(case) for case in zip(*rounds, strict=True)]
    for (copies, workers), update, received, time in zip(CASES, updates, sizes, times, strict=True):
        parameters = copies * sum(torch.Size(shape).numel() for shape in shapes)
        print(
            f"{parameters / 1e6:6.1f}M parameters, {workers:2} workers: {received / 1e6:6.1f} MB received"
            f" ({received / sizes[0]:4.1f}x), {1000 * time:7.2f} ms ({time / times[0]:4.1f}x),"
            f" scratch {scratch_bytes(update, args.device) / 1e6:.2f} MB"
        )


if __name__ == "__main__":
    main()
