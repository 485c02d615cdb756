"""A checkpoint's files: which there are, what they may name, and what stays when a save fails."""

import os
import pickle
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate.utils import ProjectConfiguration
from fronts import Run, accelerator, trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_toys import Toy
from ranks import identical, rank, snapshot
from torch import nn
from toys import adamw, loss_of, network, own_batches

from lightning_demo.checkpoint.folders import Folder
from lightning_demo.checkpoint.leftovers import Claim, remove_leftovers
from lightning_demo.checkpoint.rank_files import RankFiles
from lightning_demo.checkpoint.shard_files import POINTER, read_shards
from lightning_demo.distributed.topology import Topology
from lightning_demo.strategies.writer import finish_interrupted_save


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


class Wide(Toy):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(20, 13000), nn.Linear(13000, 20))

    def training_step(self, batch):
        self.log("own", float(rank()))
        return super().training_step(batch)


def save_by_default(folder):
    torch.manual_seed(0)
    saver = ModelCheckpoint(folder, "{step}-{own:.0f}", every_n_train_steps=1)
    host = trainer("demo", max_steps=2, enable_checkpointing=True, callbacks=[saver])
    host.fit(Wide())
    host.save_checkpoint(folder / "weights.ckpt", weights_only=True)
    trainer("demo", max_steps=3).fit(Wide(), ckpt_path=folder / "step=2-own=0.ckpt")


def test_by_default_large_states_go_into_rank_files_under_rank_0s_name(ranks, tmp_path):
    ranks(2).run(save_by_default, tmp_path)
    assert names_in(tmp_path) == ["step=2-own=0.ckpt", "step=2-own=0.ckpt.ranks", "weights.ckpt"]
    entry = torch.load(tmp_path / "step=2-own=0.ckpt", weights_only=True)["optimizer_states"][0]["demo"]
    assert (entry["workers"], entry["partial"]) == ({}, False)


def test_a_resume_on_other_workers_holds_one_mean_of_their_states(tmp_path):
    shared = {"step": 3, "save": "0", "num_ranks": 8, "num_workers": 8, "partial": False}
    for number in range(8):
        state = {0: {"step": 3, "momentum": torch.full((5,), float(number))}}
        entry = {**shared, "ranks": {number: {}}, "workers": {number: state}}
        Folder(tmp_path).save(f"optimizer0_step3_0_rank{number}.pt", entry)
    files = RankFiles(Folder(tmp_path), Topology.of_group())
    entry, problems = files.complete(0, {**shared, "ranks": {}, "workers": {}})
    (mean,) = {state[0]["momentum"] for state in entry["workers"].values()}
    assert (len(entry["workers"]), problems, mean.tolist()) == (8, [], [3.5] * 5)


@dataclass
class KilledInItsSave(Run):
    """With other data than the run before it, and once its rank files are written."""

    def batches(self):
        return 2 * super().batches()

    def after_step(self, step):
        if rank() == 0:
            self.host.strategy.checkpoint_io.save_checkpoint = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def test_a_second_run_that_is_killed_spoils_nothing_and_leaves_nothing(processes, ranks, tmp_path):
    options, path = {"rank_files": True}, tmp_path / "saved"
    whole = ranks(2).run(Run("fabric", "demo", options, path=path, save_after=(5,)))
    for target, chosen in ((path, options), (tmp_path / "never", options), (tmp_path / "single", {})):
        ended = processes.run(KilledInItsSave("fabric", "demo", chosen, path=target, save_after=(5,)))
        assert ended[0].status == -signal.SIGKILL
    resumed = ranks(2).run(Run("fabric", "demo", options, path=path, resume_after=5, save_after=(7,)))
    assert identical(resumed[0]["final"], whole[0]["final"])
    assert names_in(tmp_path) == ["saved", "saved.ranks"]
    assert len(names_in(tmp_path / "saved.ranks")) == 2


def test_another_jobs_save_is_no_leftover(tmp_path):
    claim = Claim(tmp_path / "theirs.ckpt", "theirs", 0)
    (tmp_path / "theirs.ckpt.ranks").mkdir()
    remove_leftovers(tmp_path, "ours")
    assert claim.path.exists()
    claim.close()
    assert names_in(tmp_path) == ["theirs.ckpt.ranks"]


@pytest.mark.parametrize("scheme", ["memory", "file"])
def test_a_write_that_fails_leaves_no_file(tmp_path, scheme):
    folder = Folder(f"{scheme}://{tmp_path}")
    with pytest.raises((pickle.PicklingError, AttributeError)):
        folder.save("state.pt", [torch.ones(9), lambda: None])
    assert not fsspec.filesystem(scheme).exists(f"{tmp_path}/state.pt")


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class WithExtraState(nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_shards_name_only_their_own_files_and_run_no_code(tmp_path):
    parts, ran, saved = tmp_path / "saved.ranks", tmp_path / "ran", WithExtraState(3, 2)

    def load(name):
        model = WithExtraState(3, 2)
        model.load_state_dict(read_shards({POINTER: name}, Folder(parts), model))
        return model

    for name, saved.extra in (("weights_code", MakesAFolder(ran)), ("weights_good", [7]), ("weights_path", 0)):
        dcp.save(saved.state_dict(), checkpoint_id=parts / name)
    assert identical(load("weights_good").parameters(), saved.parameters())
    assert load("weights_good").extra == [7]
    with pytest.raises(RuntimeError, match="Weights only load failed"):
        load("weights_code")

    shutil.copytree(parts / "weights_good", parts / "weights_other")
    with pytest.raises(ValueError, match="weights of another save"):
        load("weights_other")
    with pytest.raises(ValueError, match="not one of its own files"):
        load("../saved.ranks/weights_good")

    metadata = dcp.FileSystemReader(parts / "weights_path").read_metadata()
    for place in metadata.storage_data.values():
        place.relative_path = f"../weights_good/{place.relative_path}"
    (parts / "weights_path/.metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(RuntimeError, match="not one of its own files"):
        load("weights_path")

    (parts / "weights_good/.metadata").write_bytes(pickle.dumps(MakesAFolder(ran)))
    with pytest.raises(pickle.UnpicklingError, match="could run code"):
        load("weights_good")
    assert not ran.exists()


def test_finishing_a_save_replaces_no_file_but_the_checkpoint(tmp_path):
    (staged := tmp_path / "saved.ranks/.saving_1_0").mkdir(parents=True)
    for path in (staged / "saved", staged / "train.py", staged.with_name(".committed_1")):
        path.touch()
    finish_interrupted_save(tmp_path / "saved", lambda item: [item])
    assert names_in(tmp_path) == ["saved", "saved.ranks"]


def resume_and_save(folder, limit, saves):
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=limit)
    host, net = accelerator("demo", project_config=project), network()
    model, optimizer = host.prepare(net, adamw(net.parameters()))
    if Path(folder, "checkpoints").exists():
        host.load_state()
    loaded = snapshot(net.parameters())
    for batch in own_batches(saves):
        host.backward(loss_of(model, batch))
        optimizer.step()
        assert Path(host.save_state(), "optimizer.bin").exists()
    host.wait_for_everyone()
    return loaded, snapshot(net.parameters())


@pytest.mark.parametrize(("limit", "kept"), [(1, [4]), (2, [3, 4]), (None, [0, 1, 2, 3, 4])])
def test_automatic_names_go_on_after_a_resume(ranks, tmp_path, limit, kept):
    first, second, third = (ranks(2).run(resume_and_save, tmp_path, limit, saves)[0] for saves in (3, 1, 1))
    assert identical(first[1], second[0])
    assert identical(second[1], third[0])
    assert names_in(tmp_path / "checkpoints") == [f"checkpoint_{number}" for number in kept]


class SavesStateDicts(Run):
    def _loop(self, model, backward, reduce, save):
        def save_state_dicts():
            self.host.save(self.path, {"model": self.net.state_dict(), "optimizer": self.stepper.state_dict()})

        super()._loop(model, backward, reduce, save_state_dicts)


class LoadsByItself(Run):
    def _loop(self, *args):
        read = torch.load if self.method == "demo" else self.host.load
        saved, self.resume_after = read(self.path), 5
        self.net.load_state_dict(saved["model"])
        self.stepper.load_state_dict(saved["optimizer"])
        super()._loop(*args)


@pytest.mark.parametrize(("method", "rank_files"), [("demo", True), ("mtdao", True), ("demo", False)])
def test_a_script_that_handles_the_state_dicts_itself_resumes_whole(ranks, tmp_path, method, rank_files):
    options, path = {"rank_files": rank_files}, tmp_path / "saved"
    whole = ranks(2).run(SavesStateDicts("fabric", method, options, path=path, save_after=(5,)))
    resumed = ranks(2).run(LoadsByItself("fabric", method, options, path=path))
    assert identical(resumed[1]["final"], whole[1]["final"])
