"""Ray Train, on a real cluster that has only a loopback interface. It needs the `ray` extra."""

import importlib.util
import sys
import tempfile

import pytest
from commands import SCRIPTS, succeed

# A network namespace of its own, so that Ray can neither be reached nor look for a cloud's metadata.
LOOPBACK_ONLY = "unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="it needs the ray extra")
def test_prepare_trainer_takes_the_strategies_and_a_reported_checkpoint_resumes(namespaces, tmp_path):
    with tempfile.TemporaryDirectory() as short_path:  # for Ray's sockets
        variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": short_path, "GLOO_SOCKET_IFNAME": "lo"}
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this keeps it on 127.0.0.1
        succeed(*LOOPBACK_ONLY, sys.executable, SCRIPTS / "started_by_ray.py", tmp_path, env=variables)
    first, second = ((tmp_path / f"rank{rank}.txt").read_text() for rank in range(2))
    assert first == second
    whole, resumed, mtdao = (line.split() for line in first.splitlines())
    assert whole[:3] == resumed[:3]
    assert (whole[:2], mtdao[:2]) == (["demo", "6"], ["mtdao", "6"])  # each worker has had half of the data
    assert float(whole[3]) > 20
    assert len(list(tmp_path.glob("run/checkpoint_*/checkpoint.ckpt.ranks/*"))) == 2 * 2
