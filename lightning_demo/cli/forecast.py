"""How long a step will take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from lightning_demo.cli import assumptions, payloads
from lightning_demo.cli.payloads import Exchange
from lightning_demo.methods.demo.rules import DeMoRule
from lightning_demo.methods.mtdao.rules import MOMENT_PERIODS, MTDAORule
from lightning_demo.options import DeMoOptions, MTDAOOptions
from lightning_demo.options.job import METHODS
from lightning_demo.sync.link import Link
from lightning_demo.sync.reducers import AllReduce, Cost


class _Work(NamedTuple):
    """The seconds that a method's step takes beyond AdamW's."""

    fixed: float
    each_parameter: float
    each_parameter_and_packet: float = 0


# Fitted to the benchmarks at this topk, on one core of an AMD EPYC and on an H100.
_FITTED_TOPK = 64
_WORK = {
    ("demo", "cpu"): _Work(50e-3, 6.6e-9, 0.5e-9),
    ("mtdao", "cpu"): _Work(6e-3, 0.7e-9),
    ("demo", "cuda"): _Work(1e-3, 2e-12, 0.45e-12),
    ("mtdao", "cuda"): _Work(1e-3, 0),
}
_MOST_PACKETS = 8  # in two hops, a step does no more work than it would to decode this many
_INNER_LATENCY = 1e-4  # the seconds of a round trip within a site


@dataclass(frozen=True)
class Cluster:
    nodes: int
    ranks: int  # on each node
    bandwidth: float  # of the slow link, in bits a second each way
    latency: float  # the seconds of a round trip
    step_time: float  # on one node alone, or on one site if the links inside are not given
    device: str
    sites: int | None = None  # which are then the workers, in place of the nodes
    inner_bandwidth: float | None = None  # of a node, to the others of its site

    @property
    def workers(self) -> int:
        return self.sites or self.nodes

    @property
    def worker_ranks(self) -> int:
        return self.nodes // self.workers * self.ranks

    @property
    def link(self) -> Link:
        return Link(self.bandwidth, self.latency)

    def seconds_for(self, exchange: Exchange) -> float:
        return self.link.seconds_for(Cost(exchange.sent_bytes, exchange.rounds))

    def cost_of(self, seconds: float, price: float) -> float:
        return seconds / 3600 * self.nodes * price


class Forecast(NamedTuple):
    """An average step."""

    method: str  # "ddp", "hsdp", "fsdp", "demo" or "mtdao"
    overlap: bool
    sent_bytes: float  # by each worker
    computing: float
    waiting: float

    @property
    def seconds(self) -> float:
        return self.computing + self.waiting


def ddp(params: Sequence[Tensor], cluster: Cluster) -> Forecast:
    """HSDP puts the same on the slow link."""
    nbytes = sum(param.nbytes for param in params)
    waiting = cluster.link.ddp_waits(nbytes, cluster.workers, cluster.step_time)
    return Forecast("ddp", False, AllReduce.cost(nbytes, cluster.workers).sent_bytes, cluster.step_time, waiting)


def fsdp(params: Sequence[Tensor], cluster: Cluster) -> Forecast:
    """Its two all-gathers and its reduce-scatter each move half of what an all-reduce does."""
    nbytes = sum(param.nbytes for param in params)
    waiting = cluster.link.fsdp_waits(nbytes, cluster.workers, cluster.step_time)
    return Forecast("fsdp", False, 1.5 * AllReduce.cost(nbytes, cluster.workers).sent_bytes, cluster.step_time, waiting)


def demo(params: Sequence[Tensor], cluster: Cluster, options: DeMoOptions) -> list[Forecast]:
    """Without and with ``overlap``. Unless the options have a topk, it is for the one that a run starts with."""
    exchange = payloads.demo(params, cluster.workers, cluster.worker_ranks, options)
    packets = min(cluster.workers, _MOST_PACKETS) * DeMoRule(options).topk / _FITTED_TOPK
    computing, seconds = _computing("demo", params, cluster, packets), cluster.seconds_for(exchange)
    return [
        Forecast("demo", overlap, exchange.sent_bytes, computing, max(seconds - overlap * cluster.step_time, 0))
        for overlap in (False, True)
    ]


def mtdao(params: Sequence[Tensor], cluster: Cluster, options: MTDAOOptions) -> list[Forecast]:
    """With a fixed period, without and with ``overlap``. The usual measured period is too short to overlap."""
    overlaps = [False, True]
    if MTDAORule(options).measures_period:
        period = assumptions.USUAL_PERIOD
        options = replace(options, weights_every=period, sync_every=MOMENT_PERIODS * period, wire="bf16")
        overlaps = [False]
    exchanges, computing = payloads.mtdao(params, cluster.workers, options), _computing("mtdao", params, cluster)
    sent, forecasts = sum(each.frequency * each.sent_bytes for each in exchanges), []
    headers = (cluster.workers - 1) * cluster.latency  # these are waited for at once
    for overlap in overlaps:
        hidden = MTDAORule(replace(options, overlap=overlap)).delay * computing
        waiting = sum(each.frequency * max(cluster.seconds_for(each) - hidden, headers) for each in exchanges)
        forecasts.append(Forecast("mtdao", overlap, sent, computing, waiting))
    return forecasts


def on_shards(each: Forecast, cluster: Cluster) -> Forecast:
    """Each rank then does a method's work for its own shards alone."""
    return each._replace(computing=cluster.step_time + (each.computing - cluster.step_time) / cluster.worker_ranks)


def with_inner_links(each: Forecast, params: Sequence[Tensor], cluster: Cluster, is_sharded: bool) -> Forecast:
    """A site's nodes run DDP or FSDP among them. A method's exchange follows that, and is passed on to all of them."""
    nodes, nbytes = cluster.nodes // cluster.workers, sum(param.nbytes for param in params)
    if cluster.inner_bandwidth is None or nodes == 1:
        return each
    link = Link(cluster.inner_bandwidth, _INNER_LATENCY)
    waiting = (link.fsdp_waits if is_sharded else link.ddp_waits)(nbytes, nodes, cluster.step_time)
    if each.method not in METHODS:
        return each._replace(waiting=max(each.waiting, waiting))
    return each._replace(waiting=each.waiting + waiting + link.seconds_for(Cost(each.sent_bytes, nodes - 1)))


def _computing(method: str, params: Sequence[Tensor], cluster: Cluster, packets: float = 0) -> float:
    work, elements = _WORK[method, cluster.device], sum(param.numel() for param in params)
    return cluster.step_time + work.fixed + elements * (work.each_parameter + packets * work.each_parameter_and_packet)
