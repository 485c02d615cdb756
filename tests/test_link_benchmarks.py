"""The benchmarks on two network namespaces, in their quick modes. No time is asserted."""

import os
import re
import sys

import pytest
from commands import ROOT, succeed

BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture
def hosts(monkeypatch):
    """The module, where this machine allows what it does."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    import hosts

    if sys.platform != "linux":
        pytest.skip("network namespaces need Linux")
    try:
        with hosts.two_hosts(hosts.Wire(100)):
            return hosts
    except hosts.Refused as error:
        pytest.skip(str(error))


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
def test_the_hosts_are_private_and_no_faster_than_their_link(hosts, megabits, round_trip_ms):
    try:
        with hosts.two_hosts(hosts.Wire(megabits, round_trip_ms)) as pair:
            (line,) = pair.run([sys.executable, "-c", ECHO])
    except hosts.Refused as error:
        pytest.skip(str(error))
    seconds, namespace, *interfaces = line.split()
    assert float(seconds) > (0.19 if megabits else 0.1)  # a floor, which a busy machine cannot break
    assert namespace != os.readlink("/proc/self/ns/net")
    assert "wire" in interfaces


def test_a_rank_that_fails_ends_the_job_with_its_error(hosts):
    code = "import os, time; time.sleep(60) if os.environ['RANK'] == '0' else 1 / 0"
    with hosts.two_hosts(hosts.Wire()) as pair, pytest.raises(RuntimeError, match="(?s)Rank 1 failed.*ZeroDivision"):
        list(pair.run([sys.executable, "-c", code]))


def test_the_bytes_between_hosts_do_not_grow_with_their_ranks(hosts):
    table = rows(succeed(sys.executable, BENCHMARKS / "wire_bytes.py", "--quick"))[1:]
    kernel, watch, counted = ({(r[0], r[1]): int(r[at].replace(",", "")) for r in table} for at in (2, 3, 4))
    for method in ("DeMo", "MT-DAO"):
        assert counted[method, "2"] == pytest.approx(counted[method, "1"], rel=0.03)
        assert counted[method, "2"] < kernel[method, "2"] < 1.3 * counted[method, "1"] + 2 * watch[method, "2"]
    assert counted["DDP", "1"] == pytest.approx(kernel["DDP", "1"], rel=0.1)


def test_the_wall_clock_benchmark_runs_resumes_and_reports(hosts, tmp_path):
    benchmark = [sys.executable, BENCHMARKS / "wall_clock.py", tmp_path / "results.jsonl", "--quick"]
    assert "full, 100 Mbit/s: 7 runs to go" in succeed(*benchmark)
    assert succeed(*benchmark) == ""
    report = succeed(sys.executable, BENCHMARKS / "wall_clock_report.py", tmp_path / "results.jsonl")
    whole_runs = {row[0].partition(", rank")[0]: row for row in rows(report.partition("Losses")[0])}
    size = {name: float(re.sub(" kB", "e3", row[1]).removesuffix(" B")) for name, row in list(whole_runs.items())[1:]}
    assert size["DeMo"] < size["PowerSGD"] < size["DDP"]
    assert size["Post-local SGD, period 8"] < 0.8 * size["DDP"]
    assert size["DDP, fp16 hook"] == pytest.approx(size["DDP"] / 2, rel=0.15)


def test_the_docs_hold_the_published_results(tmp_path):
    pytest.importorskip("matplotlib")
    report = succeed(sys.executable, BENCHMARKS / "wall_clock_report.py", "--picture", tmp_path / "picture.png")
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
    measured, published = rows(report), rows((ROOT / "docs/slow_links.md").read_text())
    assert len(measured) > 30
    assert [row for row in measured if row not in published] == []
    assert max(map(int, re.findall(r"(\d+)%", report.partition("The error of plan")[2]))) <= 20
