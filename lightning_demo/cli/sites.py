"""Finding sites from measured links: groups of nodes with fast links inside, and slow ones between."""

from collections.abc import Callable, Sequence
from itertools import chain
from math import gcd
from typing import NamedTuple

from lightning_demo.cli.findings import Finding
from lightning_demo.sync.link import Link
from lightning_demo.sync.reducers import Cost
from lightning_demo.units import show_bandwidth, show_seconds

_YARDSTICK = Cost(25 << 20, rounds=2)  # one of DDP's buckets, so that a long link is slow as a narrow one is
_SLOWER = 5  # times the fastest link's time, from which a link is between sites


class Sites(NamedTuple):
    nodes: list[list[int]]  # of each
    within: Link  # the slowest of each kind
    between: Link


def find_sites(nodes: int, measure: Callable[[int, int], Link]) -> Sites | None:
    """Each site's first node is measured against all that have no site yet. None if node 0's links are all alike."""

    def seconds(link: Link) -> float:
        return link.seconds_for(_YARDSTICK)

    links = {node: measure(0, node) for node in range(1, nodes)}
    limit = _SLOWER * min(map(seconds, links.values()))
    if max(map(seconds, links.values())) < limit:
        return None
    first, sites, measured = 0, list[list[int]](), list[Link]()
    while True:
        measured += links.values()
        sites.append([first, *(node for node, link in links.items() if seconds(link) < limit)])
        rest = [node for node in links if node not in sites[-1]]
        if not rest:
            within = [link for link in measured if seconds(link) < limit]
            return Sites(sites, max(within, key=seconds), max(measured, key=seconds))
        first = rest[0]
        links = {node: measure(first, node) for node in rest[1:]}


def describe(sites: Sites, ranks_per_node: int) -> Finding:
    """A worker is a run of consecutive ranks, and all workers have one size."""
    sizes, in_order = list(map(len, sites.nodes)), list(chain(*sites.nodes))
    found = f"{len(sizes)} sites, of nodes {' and '.join(map(_numbers, sites.nodes))}."
    option = f"ranks_per_worker={gcd(*sizes) * ranks_per_node}"
    if in_order != sorted(in_order):
        return Finding("note", "sites", f"{found} Number each site's nodes consecutively, and then set {option}.")
    if len(set(sizes)) > 1:
        advice = f"Workers must be of one size, so set {option}. With equal sites, less would cross the slow link."
        return Finding("note", "sites", f"{found} {advice}")
    flags = f"--nodes {sum(sizes)} --gpus-per-node {ranks_per_node} --sites {len(sizes)} {link_flags(sites.between)}"
    flags += f" --inner-bandwidth {_typed(show_bandwidth(sites.within.bandwidth))}"
    return Finding("note", "sites", f"{found} Set {option}, so that each is one worker. As plan takes it: {flags}")


def link_flags(link: Link) -> str:
    return f"--bandwidth {_typed(show_bandwidth(link.bandwidth))} --latency {_typed(show_seconds(link.latency))}"


def _typed(quantity: str) -> str:
    return quantity.replace(" ", "")


def _numbers(nodes: Sequence[int]) -> str:
    """
    >>> _numbers([4, 5, 6]), _numbers([0, 2]), _numbers([3])
    ('4-6', '0,2', '3')
    """
    is_run = len(nodes) > 1 and nodes[-1] - nodes[0] == len(nodes) - 1
    return f"{nodes[0]}-{nodes[-1]}" if is_run else ",".join(map(str, nodes))
