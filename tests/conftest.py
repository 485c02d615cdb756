import contextlib
import os
import sys

import hosts
import pytest
import torch
from commands import warm_python_executable
from hypothesis import settings
from processes import Processes
from ranks import Ranks

os.environ["OMP_NUM_THREADS"] = "1"  # for the ranks, which share the machine's cores
os.environ["HF_HUB_OFFLINE"] = "1"
torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # as the warm Python has it, which can then serve the ranks too

# gloo's I/O thread spins on a lock while the thread that holds it is preempted. Under this policy, which every child
# inherits, a thread that wakes up preempts no other.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def warm_python():
    """Use it in place of ``sys.executable``, unless the test is about what a fresh interpreter imports."""
    with warm_python_executable() as executable:
        yield executable


@pytest.fixture(scope="session")
def ranks(warm_python):
    """``ranks(2).run(function, *args)`` calls the function on two connected processes."""
    groups = {}
    yield lambda size: groups.setdefault(size, Ranks(size, warm_python))
    for group in groups.values():
        group.stop()


@pytest.fixture(scope="session")
def processes(warm_python):
    """``processes.run(function, *args)`` runs the function as a script on two fresh ranks, which may die."""
    server = Processes(warm_python)
    yield server
    server.stop()


@pytest.fixture
def namespaces():
    if sys.platform != "linux":
        pytest.skip("network namespaces need Linux")
    try:
        with hosts.two_hosts(hosts.Wire(100)):
            pass
    except hosts.Refused as error:
        pytest.skip(str(error))
