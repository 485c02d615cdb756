import contextlib
import gc
import os
import signal
import sys
from itertools import groupby
from operator import attrgetter

import hosts
import pytest
import torch
from commands import warm_python_executable
from hypothesis import settings
from marks import beyond_each_value_once
from processes import Processes
from ranks import Ranks
from warm_python import OBJECTS_BETWEEN_COLLECTIONS

os.environ["OMP_NUM_THREADS"] = "1"  # for the ranks, which share the machine's cores
os.environ["HF_HUB_OFFLINE"] = "1"
torch.set_num_threads(1)
gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
if not torch.cuda.is_available():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # as the warm Python has it, which can then serve the ranks too

# gloo's I/O thread spins on a lock while the thread that holds it is preempted. Under this policy, which every child
# inherits, a thread that wakes up preempts no other.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# A shell's background job ignores SIGINT, and so would the ranks, which torch ends with it when their parent dies.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")

FRAMEWORKS = "fronts", "tiny_gpt2", "pytest", "torch.distributed.checkpoint", "torch.distributed.fsdp"
WARM_PYTHONS = pytest.StashKey()


def warm_pythons(config):
    """One with torch, and one with the frameworks too. Under xdist, the workers share those of the main process."""
    if hasattr(config, "workerinput"):
        return config.workerinput["warm_pythons"]
    if WARM_PYTHONS not in config.stash:
        servers = contextlib.ExitStack()
        config.add_cleanup(servers.close)
        with_torch = servers.enter_context(warm_python_executable())
        config.stash[WARM_PYTHONS] = with_torch, servers.enter_context(warm_python_executable(with_torch, FRAMEWORKS))
    return config.stash[WARM_PYTHONS]


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    marked = (item for item in items if item.get_closest_marker("each_value_once"))
    for _, cases in groupby((item for item in marked if not item.get_closest_marker("slow")), attrgetter("function")):
        for item in beyond_each_value_once(cases):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would visit all of the frameworks


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["warm_pythons"] = warm_pythons(node.config)


@pytest.fixture(scope="session")
def warm_python(pytestconfig):
    """Use it in place of ``sys.executable``, unless the test is about what a fresh interpreter imports."""
    return warm_pythons(pytestconfig)[0]


@pytest.fixture(scope="session")
def python_with_frameworks(pytestconfig):
    return warm_pythons(pytestconfig)[1]


@pytest.fixture(scope="module")
def ranks(python_with_frameworks):
    """``ranks(2).run(function, *args)`` calls the function on two connected processes.

    They end with the file's tests, since each gloo group of an idle process wakes a thread 100 times a second.
    """
    groups = {}
    yield lambda size: groups.setdefault(size, Ranks(size, python_with_frameworks))
    for group in groups.values():
        group.stop()


@pytest.fixture(scope="session")
def processes(python_with_frameworks):
    """``processes.run(function, *args)`` runs the function as a script on two fresh ranks, which may die."""
    server = Processes(python_with_frameworks)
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
