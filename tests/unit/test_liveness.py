"""The probe, against a real process that is first suspended and then killed."""

import json
import signal
import subprocess
import sys

import pytest
from ranks import free_port

from lightning_demo.distributed import liveness
from lightning_demo.distributed.liveness import LivenessProbe

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the probe is used only on Linux")

PEER = """
import json, runpy, sys
probe = runpy.run_path(sys.argv[1])["LivenessProbe"]()
print(json.dumps(probe.address), flush=True)
input()
"""


def test_a_suspended_peer_is_alive_and_a_killed_one_has_ended(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    command, probe = [sys.executable, "-c", PEER, liveness.__file__], LivenessProbe()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
        try:
            probe.watch(tuple(json.loads(peer.stdout.readline())))
            peer.send_signal(signal.SIGSTOP)
            assert not any(probe.peer_has_ended() for _ in range(131))  # more than its backlog holds
        finally:
            peer.kill()
    assert probe.peer_has_ended()


def test_a_port_that_refuses_from_the_start_is_not_taken_for_a_killed_peer():
    probe = LivenessProbe()
    probe.watch(("127.0.0.1", free_port()))
    assert not probe.peer_has_ended()
