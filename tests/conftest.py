import os

import pytest
from hypothesis import settings
from processes import Processes
from ranks import Ranks

os.environ["OMP_NUM_THREADS"] = "1"  # for the ranks, which share the machine's cores
os.environ["HF_HUB_OFFLINE"] = "1"

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ranks():
    """``ranks(2).run(function, *args)`` calls the function on two connected processes."""
    groups = {}
    yield lambda size: groups.setdefault(size, Ranks(size))
    for group in groups.values():
        group.stop()


@pytest.fixture(scope="session")
def processes():
    """``processes.run(function, *args)`` runs the function as a script on two fresh ranks, which may die."""
    server = Processes()
    yield server
    server.stop()
