"""What ``plan`` assumes of a run that it cannot see. ``benchmarks/plan_assumptions.py`` derives it from the loss suite.

Losses are shares of the held-out loss, and medians over the tasks unless a comment says otherwise.
"""

from math import exp, log2

from lightning_demo.methods.demo.rules import TOPKS

STEPS_FOR_LOSS = 8.6  # on the transformer under DDP, this many percent more steps lower the loss by one percent
LOSS_OVER_DDP = {"demo": 0.018, "mtdao": 0.005}  # a mean on 16 workers, in which a lower loss counts as 0
LOSS_OF_OVERLAP = 0.02  # under DeMo
LOSS_OF_HALVING_TOPK = 0.021  # below the one that a run starts with, on the transformer
GAIN_OF_TOPK = {256: 0.005, 1024: 0.008}  # over the default
USUAL_TOPK = 256  # at which the runs ended
USUAL_PERIOD = 4  # likewise, as a mean that is rounded down

# The suite has no fixed period. Release 0.2.0 measured these on the transformer with one of 32, on 4 and 16 workers.
_FEW_WORKERS, _LOSS_OF_FIXED_PERIOD = 4, (0.012, 0.091)
_LOSS_OF_LATE_AVERAGING = 0.023  # with overlap


def demo_steps(topk: int, overlap: bool) -> float:
    """What it takes to reach DDP's loss, as a multiple of DDP's steps."""
    halvings = max(log2(TOPKS[0] / topk), 0)
    return _steps_for(LOSS_OVER_DDP["demo"] + overlap * LOSS_OF_OVERLAP + halvings * LOSS_OF_HALVING_TOPK)


def mtdao_steps(is_fixed: bool, overlap: bool, workers: int) -> float:
    loss = _LOSS_OF_FIXED_PERIOD[workers > _FEW_WORKERS] if is_fixed else LOSS_OVER_DDP["mtdao"]
    return _steps_for(loss + overlap * _LOSS_OF_LATE_AVERAGING)


def _steps_for(loss: float) -> float:
    return exp(STEPS_FOR_LOSS * loss)
