"""Marks for what older releases of torch lack, and for cases that are not run by default."""

from collections import Counter

import pytest
import torch
import torch.distributed.fsdp

needs_fsdp2 = pytest.mark.skipif(not hasattr(torch.distributed.fsdp, "fully_shard"), reason="FSDP2 needs torch 2.6")
needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
needs_thread_names = pytest.mark.skipif(torch.__version__ < "2.5", reason="torch 2.4 does not name gloo's threads")


def mostly_slow(cases, every):
    """For ``parametrize``: one case in ``every`` is always run, and the others only with ``-m slow``."""
    return [case if at % every == 0 else slow(case) for at, case in enumerate(cases)]


def beyond_each_value_once(items):
    """Of one test's cases, those that are left once every value of every parameter has been covered."""
    values = {item: {(name, repr(value)) for name, value in item.callspec.params.items()} for item in items}
    uncovered = set().union(*values.values())
    uses = Counter()
    while uncovered:
        # Among equals, the case whose values have been used least.
        best = max(
            values, key=lambda item: (len(values[item] & uncovered), -sum(map(uses.get, values[item] - uncovered)))
        )
        uses.update(values[best])
        uncovered -= values.pop(best)
    return list(values)


def slow(case):
    """``case`` is a value, a tuple of them, or a ``pytest.param``."""
    if hasattr(case, "marks"):
        return pytest.param(*case.values, marks=[*case.marks, pytest.mark.slow])
    return pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow)
