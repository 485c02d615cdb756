"""The operating system keeps a command of ``compare`` from changing the user's files, whatever program it is."""

import errno
import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from lightning_demo.cli.__main__ import main
from lightning_demo.compare.sandbox import linux
from lightning_demo.compare.sandbox.choice import scratch_folder
from lightning_demo.compare.sandbox.landlock import Landlock
from lightning_demo.compare.sandbox.overlay import Overlay

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandboxes need Linux")

NOBODY, PR_SET_DUMPABLE = 65534, 4


class UnprivilegedOverlay(Overlay):
    """As a user gets it, although the tests may run as root."""

    def _enter(self):
        if os.geteuid() == 0:
            for path in (self._scratch.parent, self._scratch):
                os.chown(path, NOBODY, NOBODY)
            os.setgid(NOBODY)
            os.setuid(NOBODY)
            linux.call("prctl", PR_SET_DUMPABLE, 1)  # or /proc/self would stay root's
        super()._enter()


@pytest.fixture
def project(request, monkeypatch):
    """The working folder, with an earlier run's outputs, beside a data set and a folder for downloads."""
    with tempfile.TemporaryDirectory(dir=getattr(request, "param", "/tmp")) as top:
        for name in ("my, project/out/model.bin", "my, project/out/old/log", "data/rows", "downloads/kept"):
            Path(top, name).parent.mkdir(parents=True, exist_ok=True)
            Path(top, name).write_text("old\n")
        for path in (Path(top), *Path(top).rglob("*")) if os.geteuid() == 0 else ():
            os.chown(path, NOBODY, NOBODY)
        monkeypatch.chdir(Path(top, "my, project"))
        yield Path.cwd()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def obstacle(kind):
    with scratch_folder() as scratch:
        return kind(scratch, []).obstacle()


def run_in(kind, *command, writable=(), **variables):
    """Its output. It must succeed."""
    reason = obstacle(kind)
    if reason:
        pytest.skip(f"{kind.__name__} does not work here: {reason}")
    with scratch_folder() as scratch, tempfile.TemporaryFile("w+") as log:
        status = kind(scratch, writable).start(list(map(str, command)), os.environ | variables, log).wait()
        log.seek(0)
        output = log.read()
    assert status == 0, output
    return output


@pytest.mark.parametrize("kind", [Overlay, UnprivilegedOverlay, Landlock])
def test_a_script_sees_its_own_changes_and_the_user_sees_none(project, kind):
    before, downloads = contents(project.parent), project.with_name("downloads")
    script = """
        echo new >> out/model.bin && mv out/model.bin out/best.bin && rm -r out/old && mkdir out/old
        ln -s "$PWD/out" latest && echo again > latest/old/log
        echo fetched > ../downloads/new
        mkdir -p "$1" "$HF_HOME" && echo named > "$1/file" && echo cached > "$HF_HOME/file"
        echo shared > /dev/shm/compare$$ && cat /dev/shm/compare$$ > /dev/null && rm /dev/shm/compare$$
        cat out/best.bin out/old/log ../data/rows "$1/file" "$HF_HOME/file"; ls out
    """
    named, cache = project.with_name("runs") / "new", str(project.parent)
    output = run_in(kind, "/bin/sh", "-ec", script, "sh", named, writable=[downloads], HF_HOME=cache)
    assert output.split() == ["old", "new", "again", "old", "named", "cached", "best.bin", "old"]
    assert contents(project.parent) == before | {downloads / "new": b"fetched\n"}


CHANGES = """
import mmap, multiprocessing, os, shutil, sqlite3

out = os.environ["OUT"]
multiprocessing.Lock()
for change in (
    lambda: sqlite3.dbapi2.connect(f"file:{out}/study.db", uri=True).executescript("delete from trials"),
    lambda: mmap.mmap(os.open(f"{out}/model.bin", os.O_RDWR), 0).write(b"new"),
    lambda: (os.link(f"{out}/model.bin", "linked"), open("linked", "w")),
    lambda: (os.symlink(out, "latest"), open("latest/model.bin", "w")),
    lambda: os.truncate(f"{out}/model.bin", 0),
    lambda: os.rename(f"{out}/old", f"{out}/older"),
    lambda: shutil.rmtree(out),
    lambda: os.makedirs(f"{out}/new"),
):
    try:
        change()
        print("done")
    except (OSError, sqlite3.OperationalError):
        print("refused")
"""


@pytest.mark.parametrize(
    ("kind", "project"), [(Overlay, "/tmp"), (Overlay, "/dev/shm"), (Landlock, "/tmp")], indirect=["project"]
)
def test_no_way_of_writing_reaches_the_users_files(project, kind):
    with closing(sqlite3.connect("out/study.db")) as study:
        study.executescript("create table trials(x); insert into trials values (1)")
    before = contents(project)
    outcomes = run_in(kind, sys.executable, "-IS", "-c", CHANGES, OUT=str(project / "out")).split()
    assert contents(project) == before
    assert len(outcomes) == 8
    assert set(outcomes) == {"refused"} if kind is Landlock else outcomes.count("done") >= 7


def test_a_working_copy_links_to_what_is_large(project):
    with (project / "out" / "large.bin").open("wb") as file:
        file.truncate(1 << 27)
    output = run_in(Landlock, "/bin/sh", "-c", "wc -c < out/large.bin; echo new > out/large.bin; true")
    assert output.startswith(f"{1 << 27}\n")
    assert (project / "out" / "large.bin").stat().st_size == 1 << 27


@pytest.mark.parametrize("project", ["/dev/shm"], indirect=True)
def test_landlock_does_not_claim_to_protect_shared_memory(project):
    assert obstacle(Landlock)


def test_nothing_runs_where_nothing_can_protect_the_files(project, monkeypatch, capsys):
    def refuse(name, *_):
        raise PermissionError(errno.EPERM, f"{name}: Operation not permitted")

    monkeypatch.setattr(linux, "call", refuse)  # as an old container runtime does
    monkeypatch.setattr("signal.signal", lambda *_: None)
    before, command = contents(project), ["--", shutil.which("touch"), "ran"]
    assert main(["compare", *command]) == 1
    assert "An overlay does not work here (unshare: Operation not permitted)" in capsys.readouterr().err
    assert contents(project) == before
    main(["compare", "--writable", "/", *command])
    assert (project / "ran").exists()
