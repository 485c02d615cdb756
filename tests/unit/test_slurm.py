"""SLURM's variables, as srun, sbatch and salloc set them."""

import os

import pytest

from lightning_demo.distributed import slurm

BATCH = {
    "ENVIRONMENT": "BATCH",
    "SLURM_JOB_ID": "4711",
    "SLURM_NTASKS": "24",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
    "SLURM_JOB_NODELIST": "gpu[06-09]",
}
TASK = BATCH | {
    "SLURM_STEP_ID": "1",
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "gpu[07-09]",
    "SLURM_PROCID": "17",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
}


@pytest.fixture
def exported(monkeypatch):
    def export(variables):
        monkeypatch.setattr(os, "environ", dict(variables))
        was_task = slurm.export_torch_variables()
        added = {name: value for name, value in os.environ.items() if variables.get(name) != value}
        assert was_task == bool(added)
        return added

    return export


def test_a_task_gets_its_place_in_the_step(exported):
    added = exported(TASK)
    assert 1024 < int(added.pop("MASTER_PORT")) < 32768
    assert added == {
        "RANK": "17",
        "LOCAL_RANK": "1",
        "WORLD_SIZE": "20",
        "LOCAL_WORLD_SIZE": "4",
        "MASTER_ADDR": "gpu07",
    }


def test_the_port_is_the_steps_own(exported):
    changes = {}, {"SLURM_PROCID": "3"}, {"SLURM_STEP_ID": "2"}, {"SLURM_JOB_ID": "4712"}
    ours, other_task, *other_steps = (exported(TASK | each)["MASTER_PORT"] for each in changes)
    assert ours == other_task
    assert len({ours, *other_steps}) == 3


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("a1,b[2-3]", "a1"), ("n[008,011-012],m1", "n008"), ("rack[1-2]-n[03-04].eu", "rack1-n03.eu")],
)
def test_the_first_node_of_a_list(exported, nodes, first):
    assert exported(TASK | {"SLURM_STEP_NODELIST": nodes})["MASTER_ADDR"] == first


def test_the_users_address_is_kept(exported):
    added = exported(TASK | {"MASTER_ADDR": "gpu07-ib", "MASTER_PORT": "1234", "WORLD_SIZE": "20"})
    assert added.keys() == {"RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"}


@pytest.mark.parametrize(
    "variables",
    [{}, BATCH, {"SLURM_NTASKS": "8"}, TASK | {"SLURM_STEP_NUM_TASKS": "1"}, TASK | {"RANK": "5", "LOCAL_RANK": "5"}],
    ids=["no SLURM", "batch script", "salloc", "one task", "srun torchrun"],
)
def test_other_processes_are_left_alone(exported, variables):
    assert exported(variables) == {}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"SLURM_LOCALID": ""}, "SLURM_LOCALID does not hold a number.*set RANK, LOCAL_RANK"),
        ({"SLURM_STEP_NODELIST": "", "SLURM_JOB_NODELIST": ""}, "Set MASTER_ADDR"),
        ({"RANK": "0"}, "RANK is 0, but srun's variables make it 17"),
    ],
)
def test_it_stops_with_what_to_set(exported, changes, message):
    with pytest.raises(RuntimeError, match=message):
        exported(TASK | changes)
