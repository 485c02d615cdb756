"""Checkpoints through the front ends: other sizes, other strategies, damage and kills."""

import os
import re
import shutil
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from accelerate.utils import ProjectConfiguration
from commands import EXAMPLES, python, succeed
from fronts import FRONTS, METHODS, Run, accelerator, trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning_toys import Toy
from ranks import identical, rank, snapshot
from recording import warnings_of
from toys import adamw, loss_of, network, own_batches

both = pytest.mark.parametrize("method", METHODS)
everywhere = pytest.mark.parametrize(
    ("front", "method"), [(front, method) for front in ("trainer", "accelerate") for method in METHODS]
)
FILES = {"rank_files": True}


def rank_file(path, number):
    folder = path / "demo_ranks" if path.is_dir() else Path(f"{path}.ranks")
    (file,) = folder.glob(f"*_rank{number}.pt")
    return file


def test_weights_load_without_our_package(ranks, tmp_path):
    for method in METHODS:
        ranks(2).run(Run("trainer", method, path=tmp_path / method, save_after=(5,)))
    python(
        "import sys, torch\n"
        "sys.modules['lightning_demo'] = None\n"
        "for method in ('demo', 'mtdao'):\n"
        "    saved = torch.load(method, weights_only=True)\n"
        "    assert saved['state_dict']['net.0.weight'].shape == (70, 20)\n"
        "    assert saved['optimizer_states'][0]['demo']['version'] == 3",
        cwd=tmp_path,
    )


def momenta(optimizer):
    state = getattr(optimizer, "optimizer", optimizer).state
    return [value.clone() for entry in state.values() for name, value in sorted(entry.items()) if "momentum" in name]


class Momenta(Run):
    """Records the momenta after step 5, or as they are loaded."""

    def loss(self, model, batch, step):
        if step == 5:
            self.evaluated = momenta(self.stepper)
        return super().loss(model, batch, step)


@pytest.mark.each_value_once
@everywhere
def test_saved_on_2_ranks_and_resumed_on_1_and_3(ranks, tmp_path, front, method):
    first, second = ranks(2).run(Momenta(front, method, path=tmp_path / "saved", save_after=(5,)))
    means = [(one + other) / 2 for one, other in zip(first["evaluated"], second["evaluated"], strict=True)]
    assert any(mean.any() for mean in means)
    for size in (1, 3):
        run = Momenta(front, method, path=tmp_path / "saved", resume_after=5)
        results, warned = zip(*ranks(size).run(warnings_of, run), strict=True)
        assert f"comes from 2 workers and this run has {size}" in warned[0]
        assert identical(*(result["final"] for result in results))
        torch.testing.assert_close(results[-1]["evaluated"], means)


@both
def test_from_ddp_and_back_without_a_spike(ranks, tmp_path, method):
    def losses(*stages):
        path, found = tmp_path / "-".join(stages), []
        for stage, (start, stop) in zip(stages, ((0, 60), (60, 80), (80, 100)), strict=True):
            run = Run("trainer", stage, steps=stop, path=path, save_after=(stop,), resume_after=start)
            found += ranks(2).run(run)[0]["losses"]
        return torch.tensor(found).view(-1, 5).mean(dim=1)

    ddp, switched = losses("ddp", "ddp", "ddp"), losses("ddp", method, "ddp")
    assert ddp[11] < 0.6 * ddp[0]  # so that a restart would show
    assert (switched[12:] < ddp[11] + 0.1 * ddp[0]).all()


@pytest.mark.each_value_once
@pytest.mark.parametrize("front", FRONTS)
@both
def test_saving_on_the_main_process_alone_is_marked_partial(ranks, tmp_path, front, method):
    common = {"path": tmp_path / "saved", "norm": True}
    (saver, warned), _ = ranks(2).run(warnings_of, Run(front, method, save_after=(5,), saving_ranks=(0,), **common))
    assert "this checkpoint is marked partial" in warned
    assert identical(saver["final"], ranks(2).run(Run(front, method, norm=True))[0]["final"])
    (first, _), (second, warned) = ranks(2).run(warnings_of, Run(front, method, resume_after=5, **common))
    assert "checkpoint is partial" in warned
    assert identical(first["final"], second["final"])


def error_of(run):
    with pytest.raises(RuntimeError) as error:
        run()
    return str(error.value)


@pytest.mark.each_value_once
@pytest.mark.parametrize(
    ("front", "method", "damage"),
    [
        ("trainer", "demo", "is missing"),
        ("trainer", "mtdao", "is from another save"),
        ("fabric", "demo", "holds the state of rank 0"),
        ("fabric", "mtdao", "is missing"),
        ("accelerate", "demo", "is from another save"),
        ("accelerate", "mtdao", "cannot be read"),
    ],
)
def test_a_damaged_rank_file_stops_all_ranks_unless_it_may_be_left_out(ranks, tmp_path, front, method, damage):
    path, other = tmp_path / "saved", tmp_path / "other"
    ranks(2).run(Run(front, method, FILES, steps=5, path=path, save_after=(5,)))
    file = rank_file(path, 1)
    if damage == "is from another save":
        ranks(2).run(Run(front, method, FILES, steps=5, path=other, save_after=(5,)))
        shutil.copy(rank_file(other, 1), file)
    elif damage == "holds the state of rank 0":
        shutil.copy(rank_file(path, 0), file)
    elif damage == "is missing":
        file.unlink()
    else:
        os.truncate(file, file.stat().st_size // 2)
    for error in ranks(2).run(error_of, Run(front, method, path=path, resume_after=5)):
        assert f"{file} {damage}" in error
        assert "allow_missing_ranks=True" in error
    run = Run(front, method, {"allow_missing_ranks": True}, path=path, resume_after=5)
    (first, _), (second, warned) = ranks(2).run(warnings_of, run)
    assert f"{file} {damage}" in warned
    assert identical(first["final"], second["final"])


@dataclass
class KilledWhileSaving(Run):
    """Dies halfway through the given write of its second save, which replaces the first."""

    on_rank: int = 0
    write: int = 1

    def after_step(self, step):
        if step == 4 and rank() == self.on_rank:
            save, writes = torch.save, iter(range(1, 99))

            def save_half_and_die(item, to, *args, **kwargs):
                save(item, to, *args, **kwargs)
                if next(writes) == self.write:
                    if isinstance(to, str | Path):
                        os.truncate(to, 100)
                    os.kill(os.getpid(), signal.SIGKILL)

            torch.save = save_half_and_die


@pytest.mark.each_value_once
@pytest.mark.parametrize(
    ("front", "method", "options", "on_rank", "write"),
    [
        ("trainer", "demo", {}, 0, 2),
        ("trainer", "mtdao", FILES, 0, 2),
        ("trainer", "demo", FILES, 1, 1),
        ("accelerate", "mtdao", {}, 0, 1),
        ("accelerate", "demo", {}, 1, 1),
    ],
)
def test_kill_during_a_save_leaves_the_last_checkpoint_whole(
    processes, ranks, tmp_path, front, method, options, on_rank, write
):
    path = tmp_path / "saved"
    run = KilledWhileSaving(front, method, options, path=path, save_after=(5, 7))
    run.on_rank, run.write = on_rank, write
    ended = processes.run(run)
    assert (ended[on_rank].status, ended[1 - on_rank].status) == (-signal.SIGKILL, 1)
    resumed = ranks(2).run(Run(front, method, options, path=path, resume_after=5))
    whole = ranks(2).run(Run(front, method, path=tmp_path / "other", save_after=(5,)))
    assert identical(resumed[0]["final"], whole[0]["final"])


def on_own_disk(method, folder, resume):
    """Each rank is a node, and sees only its own folder."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NODE_RANK=str(rank()))
    disk = folder / f"node{rank()}"
    disk.mkdir(exist_ok=True)
    before, model = os.getcwd(), Toy()
    os.chdir(disk)
    try:
        host = trainer(method, FILES, max_epochs=2 if resume else 1)
        host.fit(model, ckpt_path="saved.ckpt" if resume else None)
        host.save_checkpoint("saved.ckpt")
    finally:
        os.chdir(before)
    return model.history[-1], [re.sub("_[0-9a-f]{8}_", "_", path.name) for path in disk.rglob("*.pt")]


def uninterrupted(method):
    model = Toy()
    trainer(method, max_epochs=2).fit(model)
    return model.history[-1]


@both
def test_rank_files_need_no_shared_disk(ranks, tmp_path, method):
    ranks(2).run(on_own_disk, method, tmp_path, resume=False)
    weights, files = zip(*ranks(2).run(on_own_disk, method, tmp_path, resume=True), strict=True)
    assert identical(*weights, ranks(2).run(uninterrupted, method)[0])
    assert files == (["optimizer0_step16_rank0.pt"], ["optimizer0_step16_rank1.pt"])


def keep_the_newest(folder):
    trainer("demo", FILES, max_epochs=3, enable_checkpointing=True, callbacks=[ModelCheckpoint(folder)]).fit(Toy())


def test_rank_files_go_with_their_checkpoint(ranks, tmp_path):
    ranks(2).run(keep_the_newest, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["epoch=2-step=24.ckpt", "epoch=2-step=24.ckpt.ranks"]


def resume_from_a_link(folder):
    saver = ModelCheckpoint(folder, save_last="link")
    trainer("demo", FILES, enable_checkpointing=True, callbacks=[saver]).fit(Toy())
    trainer("demo", FILES, max_epochs=2).fit(model := Toy(), ckpt_path=folder / "last.ckpt")
    return model.history[-1]


def test_rank_files_are_found_through_a_link(ranks, tmp_path):
    assert identical(*ranks(2).run(resume_from_a_link, tmp_path), ranks(2).run(uninterrupted, "demo")[0])


@pytest.mark.slow
def test_restart_recipe(warm_python, tmp_path):
    torchrun = warm_python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    script = EXAMPLES / "train_restartable.py", "--steps=20", "--save-every=5", "--kill-at=12", "--strategy=mtdao"
    new_store = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    output = succeed(*torchrun, "--nproc-per-node=2", "--max-restarts=1", *script, cwd=tmp_path, env=new_store)
    assert "resuming after step 10" in output, output
    assert "finished step 20" in output
    assert "forcefully exiting" not in output


def resume_after_an_unfinished_save(folder):
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True)
    host, net = accelerator("demo", project_config=project), network()
    model, optimizer = host.prepare(net, adamw(net.parameters()))
    history = []
    for batch in own_batches(2):
        host.backward(loss_of(model, batch))
        optimizer.step()
        history.append(snapshot(net.parameters()))
        last = host.save_state()
    if rank() == 0:
        Path(last, "demo_savings.pt").unlink()
    host.wait_for_everyone()
    host.load_state()
    return identical(history[0], snapshot(net.parameters()))


def test_automatic_names_skip_a_save_that_was_cut_short(ranks, tmp_path):
    assert ranks(2).run(resume_after_an_unfinished_save, tmp_path) == [True, True]


class Preempted(Run):
    """A SLURM job, whose requeue signal reaches one rank."""

    def __call__(self):
        place = {"PROCID": os.environ["RANK"], "LOCALID": os.environ["RANK"], "NODEID": "0", "JOB_ID": "7"}
        slurm = {**place, "NTASKS": "2", "NTASKS_PER_NODE": "2", "JOB_NAME": "job", "NNODES": "1"}
        os.environ.update({f"SLURM_{name}": value for name, value in slurm.items()}, PATH=f"{self.path}:/usr/bin:/bin")
        os.chdir(self.path)
        super().__call__()

    def after_step(self, step):
        if (step, rank()) == (5, 1):
            signal.raise_signal(signal.SIGUSR1)
        time.sleep(0.01)


def test_slurm_requeue_saves_at_one_step(processes, tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >> requeued\n')
    (tmp_path / "scontrol").chmod(0o755)
    ended = processes.run(Preempted("trainer", "mtdao", steps=100, path=tmp_path))
    assert ended[0].status == ended[1].status == 0, ended
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    entry = torch.load(tmp_path / "hpc_ckpt_1.ckpt", weights_only=True)["optimizer_states"][0]["demo"]
    assert (sorted(entry["workers"]), entry["partial"]) == ([0, 1], False)
