"""Marks for what older releases of torch lack, and for cases that are not run by default."""

import pytest
import torch
import torch.distributed.fsdp

needs_fsdp2 = pytest.mark.skipif(not hasattr(torch.distributed.fsdp, "fully_shard"), reason="FSDP2 needs torch 2.6")
needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
needs_thread_names = pytest.mark.skipif(torch.__version__ < "2.5", reason="torch 2.4 does not name gloo's threads")


def mostly_slow(cases, every):
    """For ``parametrize``: one case in ``every`` is always run, and the others only with ``-m slow``."""
    return [case if at % every == 0 else slow(case) for at, case in enumerate(cases)]


def slow(case):
    """``case`` is a value, a tuple of them, or a ``pytest.param``."""
    if hasattr(case, "marks"):
        return pytest.param(*case.values, marks=[*case.marks, pytest.mark.slow])
    return pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow)
