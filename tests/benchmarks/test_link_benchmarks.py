"""The benchmarks on two network namespaces, in their quick modes. No time is asserted."""

import ctypes
import gc
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
from dataclasses import replace

import hosts
import link_job
import pytest
import wall_clock_report
from benchmark_scripts import BENCHMARKS, run_benchmark
from commands import ROOT, succeed


@pytest.fixture
def forked_ranks(namespaces, monkeypatch):
    """Fork the benchmark's ranks from a server that has imported Lightning, which takes longer than their runs."""
    popen = subprocess.Popen

    def start(command, **keywords):
        return (ForkedRank if str(BENCHMARKS / "link_rank.py") in command else popen)(command, **keywords)

    monkeypatch.setattr(subprocess, "Popen", start)


class ForkedRank:
    """Stands in for the ``Popen`` of ``nsenter --target=<pid> --net [--user] ... python <script> <runs>``."""

    def __init__(self, command, env, stdout, stderr):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "accelerate", "pytorch_lightning", "lightning"])
        self._process = context.Process(target=self._run, args=(command, env, stdout.name, stderr.name))
        self._process.start()
        self.kill, self.wait = self._process.kill, self._process.join

    def poll(self):
        return self._process.exitcode

    @staticmethod
    def _run(command, environment, *logs):
        gc.freeze()  # a collection would copy every page that is shared with the server
        for descriptor, log in enumerate(logs, start=1):
            os.dup2(os.open(log, os.O_WRONLY), descriptor)
        pid = command[1].removeprefix("--target=")
        for kind in ("user", "net"):
            if f"--{kind}" in command:
                assert ctypes.CDLL(None).setns(os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY), 0) == 0
        os.environ.update(environment)
        sys.argv = command[-2:]
        runpy.run_path(sys.argv[0], run_name="__main__")


def shorten_runs(monkeypatch, shorten):
    """Have the ranks do ``shorten(run)`` in place of each run that a benchmark asks for."""
    measure = link_job.measure
    monkeypatch.setattr(link_job, "measure", lambda pair, runs, *rest: measure(pair, list(map(shorten, runs)), *rest))


def rows(output):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line.startswith("| ")]


ECHO = """
import os, socket, time
address = os.environ["MASTER_ADDR"], 5000
if os.environ["RANK"] == "0":
    peer, _ = socket.create_server(address).accept()
    began = time.monotonic()
    peer.sendall(bytes(250_000))
    peer.recv(1)
    print(time.monotonic() - began, os.readlink("/proc/self/ns/net"), *dict(socket.if_nameindex()).values())
else:
    for _ in range(600):
        if not (peer := socket.socket()).connect_ex(address):
            break
        time.sleep(0.1)
    peer.recv(250_000, socket.MSG_WAITALL)
    peer.send(b"x")
"""


@pytest.mark.parametrize(("megabits", "round_trip_ms"), [(10, 0), (None, 100)])
def test_the_hosts_are_private_and_no_faster_than_their_link(namespaces, megabits, round_trip_ms):
    try:
        with hosts.two_hosts(hosts.Wire(megabits, round_trip_ms)) as pair:
            (line,) = pair.run([sys.executable, "-c", ECHO])
    except hosts.Refused as error:
        pytest.skip(str(error))
    seconds, namespace, *interfaces = line.split()
    assert float(seconds) > (0.19 if megabits else 0.1)  # a floor, which a busy machine cannot break
    assert namespace != os.readlink("/proc/self/ns/net")
    assert "wire" in interfaces


def test_a_rank_that_fails_ends_the_job_with_its_error(namespaces):
    code = "import os, time; time.sleep(60) if os.environ['RANK'] == '0' else 1 / 0"
    with hosts.two_hosts(hosts.Wire()) as pair, pytest.raises(RuntimeError, match="(?s)Rank 1 failed.*ZeroDivision"):
        list(pair.run([sys.executable, "-c", code]))


@pytest.mark.slow
def test_the_bytes_between_hosts_do_not_grow_with_their_ranks(forked_ranks, monkeypatch):
    def shorten(run):
        return replace(run, steps=10, options={"sync_every": 8} | run.options) if run.method == "mtdao" else run

    shorten_runs(monkeypatch, shorten)
    table = rows(run_benchmark("wire_bytes", "--quick"))[1:]
    kernel, watch, counted = ({(r[0], r[1]): int(r[at].replace(",", "")) for r in table} for at in (2, 3, 4))
    for method in ("DeMo", "MT-DAO"):
        assert counted[method, "2"] == pytest.approx(counted[method, "1"], rel=0.03)
        assert counted[method, "2"] < kernel[method, "2"] < 1.3 * counted[method, "1"] + 2 * watch[method, "2"]
    assert counted["DDP", "1"] == pytest.approx(kernel["DDP", "1"], rel=0.1)


GATHERS = """
import sys, torch, torch.distributed as dist
sys.path.append(sys.argv[1])
from hosts import link_bytes
from lightning_demo.distributed.traffic import Traffic
from lightning_demo.report.script_collectives import ScriptCollectives
dist.init_process_group("gloo")
counter, traffic = ScriptCollectives(ranks_per_worker=1, warns=False), Traffic()
counter.after_step(traffic)
before = link_bytes()
for _ in range(200):
    dist.all_gather([torch.zeros(1), torch.zeros(1)], torch.ones(1))
counter.after_step(traffic)
print(traffic.take()["script_bytes"] / (link_bytes() - before))
"""


@pytest.mark.slow
def test_a_scripts_small_gathers_are_counted_as_the_kernel_counts_them(namespaces):
    with hosts.two_hosts(hosts.Wire(100)) as pair:
        (ratio,) = pair.run([sys.executable, "-c", GATHERS, BENCHMARKS])
    assert 0.7 < float(ratio) < 1.3


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0 or not os.path.exists("/dev/net/tun"), reason="needs root and /dev/net/tun")
def test_two_hops_send_less_than_an_all_gather_by_the_kernels_count(namespaces, warm_python):
    output = succeed(warm_python, BENCHMARKS / "many_hosts.py", "--hosts", 8, "--width", 128, "--delayed-hosts")
    two_hops, all_gather = ([int(cell.replace(",", "")) for cell in row[2:4]] for row in rows(output)[1:3])
    assert two_hops[1] < two_hops[0] < 0.7 * all_gather[0]


@pytest.mark.slow
def test_the_wall_clock_benchmark_runs_resumes_and_reports(forked_ranks, monkeypatch, tmp_path):
    shorten_runs(monkeypatch, lambda run: replace(run, warm_up=2, steps=12) if run.warm_up else replace(run, batch=1))
    benchmark = ["wall_clock", tmp_path / "results.jsonl", "--quick"]
    assert "stretch, 100 Mbit/s: 12 runs to go" in run_benchmark(*benchmark)
    assert run_benchmark(*benchmark) == ""
    assert "stretch, 1 Gbit/s: 7 runs to go" in run_benchmark(*benchmark[:1], tmp_path / "brief", "--quick", "--brief")
    assert "| Method | 1 Gbit/s |" in run_benchmark("wall_clock_report", tmp_path / "brief")
    report = run_benchmark("wall_clock_report", tmp_path / "results.jsonl")
    whole_runs = {
        row[0].partition(", rank")[0]: row for row in rows(report.partition("\n100 Mbit/s\n")[2].partition("Losses")[0])
    }
    size = {name: float(re.sub(" kB", "e3", row[1]).removesuffix(" B")) for name, row in list(whole_runs.items())[1:]}
    assert size["DeMo"] < size["PowerSGD"] < size["DDP"]
    assert size["Post-local SGD, period 8"] < 0.8 * size["DDP"]
    assert size["DDP, fp16 hook"] == pytest.approx(size["DDP"] / 2, rel=0.15)


def test_publishing_draws_the_picture_and_replaces_only_the_figures(tmp_path):
    pytest.importorskip("matplotlib")
    pages = [tmp_path / "README.md", tmp_path / "docs/measurements.md"]
    for folder in ("docs", "benchmarks/results"):
        (tmp_path / folder).mkdir(parents=True)
    for page in pages:
        page.write_bytes((ROOT / page.relative_to(tmp_path)).read_bytes().replace(b"clock -->\n", b"clock -->\nSTALE"))
    results = wall_clock_report.Results(wall_clock_report.DEFAULT_PATH)
    wall_clock_report.publish(results, [hosts.Wire(1000)], tmp_path)
    assert (tmp_path / "docs/wall_clock.png").read_bytes().startswith(b"\x89PNG")
    assert wall_clock_report.Results(tmp_path / "benchmarks/results/wall_clock.jsonl").entries == results.entries
    for page, figure in zip(pages, ("times sooner", "| Method | 1 Gbit/s |"), strict=True):
        old, new = (
            re.split("<!-- wall clock -->|<!-- end -->", each.read_text(encoding="utf-8"))
            for each in (ROOT / page.relative_to(tmp_path), page)
        )
        assert (new[0], new[2:]) == (old[0], old[2:])
        assert figure in new[1]
        assert "STALE" not in new[1]


def test_the_docs_hold_the_published_results():
    report = run_benchmark("wall_clock_report")
    measured = rows(report.partition("\n100 Mbit/s\n")[2].partition("Losses")[0])
    page = (ROOT / "docs/measurements.md").read_text(encoding="utf-8")
    assert len(measured) > 5
    shown = rows(page.partition("\n## On a slow link\n")[2].partition("\n## ")[0])
    assert shown[: len(measured)] == measured
    assert all(row in rows(report) for row in shown)
    assert max(map(int, re.findall(r"(\d+)%", report.partition("The error of plan")[2]))) <= 20
