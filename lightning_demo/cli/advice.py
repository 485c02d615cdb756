"""The ways to run a job, and which of them reaches DDP's loss first."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from lightning_demo.cli import assumptions, forecast
from lightning_demo.cli.forecast import Cluster, Forecast
from lightning_demo.cli.sizes import USABLE_SHARE, Checkpoint, Sizes
from lightning_demo.methods.demo.rules import TOPKS, DeMoRule
from lightning_demo.options import DeMoOptions, MTDAOOptions
from lightning_demo.options.job import METHODS

_SPARE_SHARE = 0.05  # by which a step may grow for a larger topk, which is about what its lower loss is worth


class Candidate(NamedTuple):
    forecast: Forecast
    topk: int | None  # that DeMo's forecast is for
    steps_needed: float  # for DDP's loss, as a multiple of DDP's
    is_sharded: bool
    gpu_bytes: float
    fits: bool
    checkpoint: Checkpoint

    @property
    def is_ours(self) -> bool:
        return self.forecast.method in METHODS

    @property
    def time_to_loss(self) -> float:
        return self.forecast.seconds * self.steps_needed


class Advice(NamedTuple):
    best: Candidate
    options: Mapping[str, Any]
    with_more_bytes: Candidate | None = None  # DeMo with a larger topk, where the link has room for it


class Planner:
    """``capacity`` is the memory of each GPU."""

    def __init__(
        self, params: Sequence[Tensor], cluster: Cluster, capacity: float, demo: DeMoOptions, mtdao: MTDAOOptions
    ) -> None:
        self.cluster, self.capacity, self.sizes = cluster, capacity, Sizes(params, cluster)
        self._params, self.demo, self.mtdao = params, demo, mtdao
        ddp = forecast.ddp(params, cluster)
        self.baselines = [self._candidate(ddp, is_sharded=False)]
        if cluster.worker_ranks > 1:
            self.baselines.append(self._candidate(ddp._replace(method="hsdp"), is_sharded=True))
        self.baselines.append(self._candidate(forecast.fsdp(params, cluster), is_sharded=True))

        self._at_start, self._overlapped = self._demo_at(DeMoRule(demo).topk)
        # The default topk rises while a run needs it, and nobody knows beforehand whether it will.
        self.cautious = self._at_start if demo.topk else self._demo_at(assumptions.USUAL_TOPK)[0]
        self._mtdao = [
            self._ours(each, assumptions.mtdao_steps(bool(mtdao.sync_every), each.overlap, cluster.workers))
            for each in forecast.mtdao(params, cluster, mtdao)
        ]

    @property
    def candidates(self) -> list[Candidate]:
        risen = [] if self.demo.topk else [self.cautious]
        return [*self.baselines, self._at_start, self._overlapped, *risen, *self._mtdao]

    @property
    def slowest_demo(self) -> Candidate:
        """At the largest topk that the default rises to."""
        return self._demo_at(TOPKS[-1])[0]

    @property
    def baseline(self) -> Candidate:
        """What would be used without a method of ours."""
        return _first(self.baselines) or self.baselines[0]

    def advise(self) -> Advice | None:
        """None if nothing fits."""
        demo = [self._at_start, self._overlapped] if self.demo.topk else [self.cautious]
        best = _first([*self.baselines, *demo, *self._mtdao])
        if best is None or not best.is_ours:
            return best and Advice(best, {})
        if best.forecast.method == "mtdao":
            return Advice(best, self._options(best, sync_every=self.mtdao.sync_every))
        # A run whose topk has risen does not overlap, so that choice goes by the topk at the start.
        if self._overlapped.time_to_loss < self._at_start.time_to_loss:
            return Advice(self._overlapped, self._options(self._overlapped, topk=self.demo.topk))
        larger = self._largest_that_is_nearly_free()
        # A fixed topk does not rise, so only the largest one is at least as good as the default for every run.
        if larger is None or larger.topk != TOPKS[-1] or self.demo.topk:
            return Advice(best, self._options(best, topk=self.demo.topk), larger)
        return Advice(larger, self._options(larger, topk=larger.topk), larger)

    def _largest_that_is_nearly_free(self) -> Candidate | None:
        for topk in sorted(assumptions.GAIN_OF_TOPK, reverse=True):
            if topk > DeMoRule(self.demo).topk:
                larger = self._demo_at(topk)[0]
                if larger.forecast.seconds <= (1 + _SPARE_SHARE) * self._at_start.forecast.seconds:
                    return larger
        return None

    def _options(self, best: Candidate, **given: int | None) -> dict[str, Any]:
        options = {
            **given,
            "overlap": best.forecast.overlap,
            "shard": best.is_sharded,
            "ranks_per_worker": self.cluster.sites and self.cluster.worker_ranks,
        }
        return {name: value for name, value in options.items() if value}

    def _demo_at(self, topk: int) -> list[Candidate]:
        """Without and with overlap."""
        forecasts = forecast.demo(self._params, self.cluster, replace(self.demo, topk=topk))
        return [self._ours(each, assumptions.demo_steps(topk, each.overlap), topk) for each in forecasts]

    def _ours(self, each: Forecast, steps: float, topk: int | None = None) -> Candidate:
        whole = self._candidate(each, False, steps, topk)
        return whole if whole.fits or self.cluster.worker_ranks == 1 else self._candidate(each, True, steps, topk)

    def _candidate(self, each: Forecast, is_sharded: bool, steps: float = 1, topk: int | None = None) -> Candidate:
        needed = self.sizes.on_each_gpu(each.method, each.overlap, is_sharded)
        if is_sharded:
            each = forecast.on_shards(each, self.cluster)
        return Candidate(
            forecast=forecast.with_inner_links(each, self._params, self.cluster, is_sharded),
            topk=topk,
            steps_needed=steps,
            is_sharded=is_sharded,
            gpu_bytes=needed,
            fits=needed <= USABLE_SHARE * self.capacity,
            checkpoint=self.sizes.checkpoint(each.method, is_sharded),
        )


def _first(candidates: Sequence[Candidate]) -> Candidate | None:
    """In a tie, the one that is listed first."""
    return min((each for each in candidates if each.fits), key=lambda each: each.time_to_loss, default=None)
