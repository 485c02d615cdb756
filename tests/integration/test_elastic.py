"""Under ``torchrun --nnodes 2:3``, a job goes on without a lost node, and takes it back."""

import os
import signal
import time
from contextlib import ExitStack, suppress
from itertools import groupby, pairwise

import pytest
from commands import SCRIPTS, TIMEOUT_SECONDS, end, start
from ranks import free_port


@pytest.mark.slow
@pytest.mark.parametrize("front", ["trainer", "accelerate"])
def test_three_nodes_then_two_then_three_with_no_jump_in_loss(warm_python, tmp_path, front):
    rendezvous = "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"
    torchrun = warm_python, "-m", "torch.distributed.run", "--nnodes=2:3", "--max-restarts=3", *rendezvous
    (losses := tmp_path / "losses").touch()
    agents = {}

    def start_node(name):
        soon = f"--rdzv-conf=last_call_timeout=3,keep_alive_interval=1,is_host={name == 'first'}"
        log = stack.enter_context((tmp_path / f"{name}.log").open("w"))
        variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "NODE": name}
        agents[name] = start((*torchrun, soon, SCRIPTS / "elastic.py", front), log, tmp_path, variables)
        stack.callback(kill_node, name)

    def kill_node(name):
        if (agent := agents[name]).poll() is None:
            end(agent)
            with suppress(FileNotFoundError, ProcessLookupError):
                os.kill(int((tmp_path / f"{name}.pid").read_text()), signal.SIGKILL)

    def stages():
        rows = (line.split() for line in losses.read_text().split("\n")[:-1])
        return [
            (int(size), [(int(step), float(loss)) for _, step, loss in each])
            for size, each in groupby(rows, lambda row: row[0])
        ]

    def wait_for(*sizes):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while [size for size, rows in stages() if len(rows) > 22][-len(sizes) :] != list(sizes):
            assert time.monotonic() < deadline, (tmp_path / "first.log").read_text()
            time.sleep(0.2)

    with ExitStack() as stack:
        for name in ("first", "second", "third"):
            start_node(name)
        wait_for(3)
        kill_node("third")
        wait_for(3, 2)
        start_node("third again")
        wait_for(3, 2, 3)
    for (_, before), (_, after) in pairwise(stages()[-3:]):
        step, loss = after[0]
        assert before[-1][0] - 6 <= step <= before[-1][0] + 1
        assert max(each for _, each in after) < 1.05 * loss < 1.1 * dict(before)[step - 1]
        assert after[-1][1] < loss
