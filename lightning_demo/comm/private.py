"""Every use of a private name in torch.distributed. tests/test_private_hooks.py fails when one of them moves."""

import torch.distributed as dist


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def collectives_begun() -> int:
    """How many collectives this rank has started on the default group, whoever asked for them."""
    group = dist.group.WORLD
    try:
        return 0 if group is None else int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    except RuntimeError:  # a backend that does not count
        return 0
