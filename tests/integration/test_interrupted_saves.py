"""At every instant of a save, all nodes have one whole checkpoint, even if each has a disk of its own."""

import errno
import os
import shutil
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import fsspec
import pytest
import torch
from accelerate.utils import ProjectConfiguration
from fronts import METHODS, Run, accelerator, become_nodes, on_nodes, trainer
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from lightning_toys import Toy
from marks import mostly_slow, needs_fsdp2
from ranks import identical, rank
from recording import warnings_of
from toys import adamw, network

from lightning_demo.checkpoint.rank_files import RankFiles
from lightning_demo.checkpoint.staging import Staging

FILES = {"rank_files": True}


def on_own_disk(folder, run):
    become_nodes(1)
    (disk := folder / f"node{os.environ['NODE_RANK']}").mkdir(exist_ok=True)
    before = os.getcwd()
    os.chdir(disk)
    try:
        return warnings_of(run)
    finally:
        os.chdir(before)


@dataclass
class OwnDisks(Run):
    path: str = "saved"

    def model(self):
        if self.front == "accelerate":
            self.host.project_configuration.save_on_each_node = True
        return super().model()


# What a rank is about to do in its second save, and the step from which the job must resume if it fails there.
STAGES = {
    "write its rank file": (RankFiles, "write", 5),
    "write its main file": (torch, "save", 5),
    "finish its main file": (Staging, "flush", 5),
    "move its main file into place": (Staging, "commit", 7),
    "remove the older files": (Staging, "close", 7),
}


@dataclass
class Interrupted(OwnDisks):
    stage: str = ""
    victim: int = 0
    is_disk_full: bool = False

    def after_step(self, step):
        if (step, rank()) != (4, self.victim):
            return
        owner, name, _ = STAGES[self.stage]
        original = getattr(owner, name)

        def fail(*args, **kwargs):
            if owner is torch and "_rank" in Path(str(args[1])).name:  # the rank file
                return original(*args, **kwargs)
            time.sleep(0.5)  # so that the other rank gets as far as it can
            if self.is_disk_full:
                raise OSError(errno.ENOSPC, "No space left on device")
            return os.kill(os.getpid(), signal.SIGKILL)

        setattr(owner, name, fail)


def assert_resumes_whole(ranks, folder, front, method, after):
    saves = tuple(step for step in (5, 7) if step <= after)  # under MT-DAO, each averages the weights
    expected = ranks(2).run(Run(front, method, save_after=saves, path=folder / "undisturbed"))[0]["final"]
    for result, warned in ranks(2).run(on_own_disk, folder, OwnDisks(front, method, FILES, resume_after=after)):
        assert "partial" not in warned
        assert identical(result["final"], expected)


@pytest.mark.each_value_once
@pytest.mark.parametrize("front", ["trainer", "accelerate"])
@pytest.mark.parametrize(("number", "stage"), list(enumerate(STAGES)))
def test_a_kill_at_each_stage(processes, ranks, tmp_path, front, number, stage):
    method, victim = METHODS[number % 2], int(front == "trainer") ^ (number == 0)
    run = Interrupted(front, method, FILES, save_after=(5, 7), stage=stage, victim=victim)
    ended = processes.run(on_own_disk, tmp_path, run)
    assert (ended[victim].status, ended[1 - victim].status) == (-signal.SIGKILL, 1)
    assert_resumes_whole(ranks, tmp_path, front, method, after=STAGES[stage][2])


@pytest.mark.parametrize("front", mostly_slow(["fabric", "accelerate"], every=2))
def test_a_full_disk_on_one_node(processes, ranks, tmp_path, front):
    run = Interrupted(front, "demo", FILES, save_after=(5, 7), stage="write its main file", victim=1, is_disk_full=True)
    assert "Rank 1 failed with OSError: [Errno 28]" in processes.run(on_own_disk, tmp_path, run)[0].output
    assert_resumes_whole(ranks, tmp_path, front, "demo", after=5)


class LosesRank0(OwnDisks):
    def after_step(self, step):
        if step == 4:
            time.sleep(0.5)
            time.sleep(0.5) if rank() else os.kill(os.getpid(), signal.SIGKILL)


def test_the_survivor_of_rank_0_keeps_its_whole_checkpoint(processes, ranks, tmp_path):
    ended = processes.run(on_own_disk, tmp_path, LosesRank0("accelerate", "mtdao", FILES, save_after=(5, 6)))
    assert "rank 0 was killed" in ended[1].output
    assert_resumes_whole(ranks, tmp_path, "accelerate", "mtdao", after=5)


class SavesOnException(OwnDisks):
    def callbacks(self):
        return [OnExceptionCheckpoint(".", "saved")]

    def after_step(self, step):
        if (step, rank()) == (5, 1):
            raise KeyError


def test_a_save_after_a_failure_goes_beside_the_whole_checkpoint(processes, tmp_path):
    processes.run(on_own_disk, tmp_path, SavesOnException("trainer", "demo", FILES, path="saved.ckpt", save_after=(5,)))
    for name, is_partial in (("saved.ckpt", False), ("saved.ckpt.partial", True)):
        saved = torch.load(tmp_path / "node0" / name, weights_only=True)
        assert saved["optimizer_states"][0]["demo"]["partial"] == is_partial


def copy_during_an_asynchronous_save(folder, options):
    """The second save's main file is not written until the folder has been copied."""
    copied = threading.Event()

    class SlowDisk(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, *args, **kwargs):
            assert checkpoint["global_step"] == 3 or copied.wait(60)
            super().save_checkpoint(checkpoint, *args, **kwargs)

    def copy(host, *_):
        if host.global_step == 3:
            time.sleep(1)
        if host.global_step == 8:
            if rank() == 0:
                shutil.copytree(folder / "run", folder / "copy")
            copied.set()

    saver = ModelCheckpoint(folder / "run", "{step}", every_n_train_steps=3)
    callbacks, plugins = [saver, LambdaCallback(on_train_batch_end=copy)], [AsyncCheckpointIO(SlowDisk())]
    trainer("demo", options, enable_checkpointing=True, callbacks=callbacks, plugins=plugins).fit(Toy())
    for path in ("copy/step=3.ckpt", "run/step=6.ckpt"):
        _, warned = warnings_of(lambda path=path: trainer("demo", options).fit(Toy(), ckpt_path=folder / path))
        assert "is lost" not in warned


@pytest.mark.parametrize("options", [FILES, pytest.param({"shard": True}, marks=needs_fsdp2)], ids=str)
def test_an_asynchronous_save_keeps_the_old_checkpoint_until_the_new_one_is_whole(ranks, tmp_path, options):
    ranks(2).run(copy_during_an_asynchronous_save, tmp_path, options)
    assert sorted(path.name for path in (tmp_path / "run").iterdir()) == ["step=6.ckpt", "step=6.ckpt.ranks"]


def at_a_url(folder, run):
    class Bucket(DirFileSystem):
        """Storage that is not a local path to the product, and that all ranks see."""

        protocol = "bucket"

        def __init__(self, **_):
            super().__init__(str(folder), LocalFileSystem(auto_mkdir=True))

    fsspec.register_implementation("bucket", Bucket, clobber=True)
    return warnings_of(lambda: on_nodes(run))


@pytest.mark.parametrize(
    ("front", "scheme", "options"),
    mostly_slow(
        [
            ("trainer", "local", FILES),
            ("trainer", "bucket", FILES),
            pytest.param("fabric", "bucket", {"shard": True}, marks=needs_fsdp2),
        ],
        every=2,
    ),
)
def test_rank_files_and_shards_go_to_a_url(ranks, tmp_path, front, scheme, options):
    if scheme == "local" and scheme not in fsspec.available_protocols():
        pytest.skip("this fsspec has no local://")
    path = f"{scheme}://{tmp_path if scheme == 'local' else 'job'}/saved"
    whole = ranks(4).run(at_a_url, tmp_path, Run(front, "mtdao", options, path=path, save_after=(3, 5)))
    for result, warned in ranks(4).run(at_a_url, tmp_path, Run(front, "mtdao", options, path=path, resume_after=5)):
        assert "partial" not in warned
        assert identical(result["final"], whole[0][0]["final"])
    assert len(list(tmp_path.rglob("optimizer*"))) == len(list(tmp_path.rglob("optimizer0_step5_*"))) == 4


def save_twice_and_keep_one(folder):
    host = accelerator(
        "demo", project_config=ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=1)
    )
    net, seen = network(), []
    host.prepare(net, adamw(net.parameters()))
    host.register_save_state_pre_hook(
        lambda *_: seen.append(Path(folder, "checkpoints/checkpoint_0/optimizer.bin").exists())
    )
    host.save_state()
    host.save_state()
    return seen


def test_accelerates_total_limit_removes_the_old_checkpoint_last(ranks, tmp_path):
    assert ranks(2).run(save_twice_and_keep_one, tmp_path)[0] == [False, True]
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["checkpoint_1"]
