"""Whole scripts, under Accelerate's and torch's own launchers."""

import re
import sys

import pytest
import tiny_gpt2
from commands import ACCELERATE, EXAMPLES, SCRIPTS, python, run_together, succeed
from marks import slow
from ranks import free_port, identical
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel

SCRIPT = SCRIPTS / "started_by_accelerate.py"
DEMO, TWO_NODES = EXAMPLES / "demo.yaml", EXAMPLES / "demo_two_nodes.yaml"


def weights_in(output):
    return dict(re.findall(r"rank (\d) weights (\S+)", output))


def without_block(path):
    return path.read_text().partition("demo_config:")[0]


@pytest.fixture(scope="module")
def launch(warm_python):
    return warm_python, ACCELERATE, "launch"


@pytest.fixture
def on_two_nodes(launch, tmp_path):
    def command(config, machine, port):
        return [*launch, "--config", config, f"--machine_rank={machine}", f"--main_process_port={port}", SCRIPT]

    def run(second_config, *second_prefix):
        (tmp_path / "second.yaml").write_text(second_config)
        port = free_port()
        return run_together(command(TWO_NODES, 0, port), [*second_prefix, *command(tmp_path / "second.yaml", 1, port)])

    return run


@pytest.fixture(scope="module")
def one_node(launch):
    return succeed(*launch, "--config_file", DEMO, SCRIPT, "--config", "the script's own")


def test_unmodified_script(one_node):
    weights = weights_in(one_node)
    assert weights["0"] == weights["1"]
    assert one_node.count("""optimizer DeMo, arguments ['--config', "the script's own"]""") == 2
    assert "no GPU found, so this machine runs 2 CPU process" in one_node
    assert one_node.count("4 steps, 2 workers") == 1  # with no end_training()
    assert "no step was taken" not in one_node


@pytest.mark.parametrize(
    ("config", "is_fresh"), [("demo.yaml", False), slow(("demo.yaml", True)), slow(("mtdao.yaml", False))]
)
def test_example_with_the_documented_command(launch, config, is_fresh):
    command = (ACCELERATE, "launch") if is_fresh else launch
    output = succeed(*command, "--config", config, "train_accelerate.py", "--steps=40", cwd=EXAMPLES)
    assert float(re.search(r"validation loss: (\S+)", output)[1]) < 3.3  # letter frequencies alone give 3.35
    assert output.count("40 steps, 2 workers") == 1


def test_two_nodes_reach_one_nodes_weights(on_two_nodes, one_node):
    (first_status, first), (second_status, second) = on_two_nodes(TWO_NODES.read_text())
    assert (first_status, second_status) == (0, 0), first + second
    assert weights_in(first + second) == weights_in(one_node)


def test_node_with_other_settings_stops_both(on_two_nodes):
    for status, output in on_two_nodes(TWO_NODES.read_text() + "  chunk: 32\n"):
        assert status != 0
        assert "chunk is 64 on rank 0 but 32 on rank 1" in output


@pytest.mark.slow
def test_node_with_another_version_stops_both(on_two_nodes, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("from lightning_demo import versions\nversions.VERSION = '0.0.1'\n")
    for status, output in on_two_nodes(TWO_NODES.read_text(), "env", f"PYTHONPATH={tmp_path}"):
        assert status != 0
        assert re.search(r"lightning-demo version is \S+ on rank 0 but 0.0.1 on rank 1", output)


def test_node_without_the_block_stops_the_job(on_two_nodes):
    (status, output), _ = on_two_nodes(without_block(TWO_NODES))
    assert status != 0
    assert "rank 1 did not start DeMo" in output
    assert not weights_in(output)


def test_node_that_never_starts(launch, tmp_path):
    (tmp_path / "first.yaml").write_text(TWO_NODES.read_text() + "  timeout: 4\n")
    command = *launch, "--config", tmp_path / "first.yaml", f"--main_process_port={free_port()}", SCRIPT
    ((status, output),) = run_together(command)
    assert status != 0
    assert "the machines did not all connect (timeout: 4 s)" in output


def test_worker_whose_python_lacks_the_plugin_stops(launch, tmp_path):
    # -S skips .pth files, and so the hook.
    interpreter = tmp_path / "python"
    interpreter.write_text(f'#!/bin/sh\nPYTHONPATH="{":".join(sys.path[1:])}" exec "{sys.executable}" -S "$@"\n')
    interpreter.chmod(0o755)
    ((status, output),) = run_together([*launch, "--config", DEMO, SCRIPT], env={"PYTHON_EXEC": str(interpreter)})
    assert status != 0
    assert "lightning-demo is not installed for the Python that runs this worker" in output


def test_launch_without_the_block_is_stock(tmp_path):
    (tmp_path / "stock.yaml").write_text("distributed_type: 'NO'\nuse_cpu: true\n")
    (tmp_path / "script.py").write_text(
        "import os, re, sys, accelerate\n"
        "ours = [name for name in [*sys.modules, *os.environ] if re.search('(?i)_demo|accelerate_plugin', name)]\n"
        "assert ours == ['_lightning_demo_hook'], ours\n"
        "assert 'ACCELERATE_TORCH_DEVICE' not in os.environ\n"
        "print('only this')"
    )
    output = succeed(ACCELERATE, "launch", "--config_file", "stock.yaml", "script.py", cwd=tmp_path)
    assert output.splitlines()[-1] == "only this"
    assert "demo" not in output.lower()


@pytest.mark.slow
def test_module_launcher_and_a_script_that_never_prepares(tmp_path):
    (tmp_path / "script.py").write_text("import accelerate, sys; assert 'torchmetrics' not in sys.modules")
    launcher = sys.executable, "-m", "accelerate.commands.launch"
    assert "no step was taken" in succeed(*launcher, "--config", DEMO, "script.py", cwd=tmp_path)


def test_plugin_in_code_under_torchrun_and_in_a_notebook(warm_python):
    torchrun = warm_python, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"
    outputs = (
        succeed(*torchrun, SCRIPT, "--in-code"),
        succeed(warm_python, SCRIPT, "--in-code", "--notebook", free_port()),
    )
    for output in outputs:
        assert output.count("topk=16") == output.count("4 steps, 2 workers") == 1
    assert len({weights_in(output)[rank] for output in outputs for rank in "01"}) == 1


@pytest.mark.slow
def test_transformers_example_resumes_bit_exactly(launch, tmp_path):
    tiny_gpt2.write(tmp_path / "model")
    command = *launch, "--config", DEMO, EXAMPLES / "finetune_transformers.py", "--model=model", "--steps=20"
    output = succeed(*command, "--output=whole", cwd=tmp_path)
    assert "'comm/savings'" in output
    assert output.count("20 steps, 2 workers") == 1
    succeed(*command, "--output=resumed", "--resume=whole/checkpoint-10", cwd=tmp_path)
    whole, resumed = (load_file(tmp_path / run / "checkpoint-20" / "model.safetensors") for run in ("whole", "resumed"))
    assert identical(whole.values(), resumed.values())


def test_the_environment_variable_under_torchrun(warm_python):
    torchrun = (
        warm_python,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    )
    output = succeed(*torchrun, SCRIPT, env={"LIGHTNING_DEMO": "demo"})
    assert len(set(weights_in(output).values())) == 1
    assert "Each of 2 workers" in output
    assert "LIGHTNING_DEMO=demo turned it on" in output


def test_bare_srun(warm_python, one_node):
    step = "SLURM_STEP_NUM_TASKS=2", "SLURM_STEP_NODELIST=127.0.0.[1-2]", f"MASTER_PORT={free_port()}"
    tasks = (("env", *step, f"SLURM_PROCID={rank}", "SLURM_LOCALID=0", warm_python, SCRIPT) for rank in range(2))
    statuses, outputs = zip(*run_together(*tasks, env={"LIGHTNING_DEMO": str(DEMO)}), strict=True)
    assert statuses == (0, 0), outputs
    assert "4 steps, 2 workers" in outputs[0]
    assert weights_in("".join(outputs)) == weights_in(one_node)


def test_plugin_in_code_under_bare_srun(warm_python):
    step = "SLURM_NTASKS=2", "SLURM_NODELIST=127.0.0.1", f"MASTER_PORT={free_port()}"
    places = ((f"SLURM_PROCID={rank}", f"SLURM_LOCALID={rank}") for rank in range(2))
    tasks = (("env", *step, *place, warm_python, SCRIPT, "--in-code") for place in places)
    statuses, outputs = zip(*run_together(*tasks), strict=True)
    assert statuses == (0, 0), outputs
    assert "4 steps, 2 workers" in outputs[0]


def test_the_patches_come_off_with_the_last_accelerator(python_with_frameworks):
    python(
        "import gc, accelerate, accelerate_plugin\n"
        "stock = dict(vars(accelerate.Accelerator))\n"
        "attached = [accelerate_plugin.DeMoPlugin().attach(accelerate.Accelerator(cpu=True)) for _ in range(2)]\n"
        "while attached:\n"
        "    assert accelerate.Accelerator.prepare is not stock['prepare']\n"
        "    attached.pop()\n"
        "    gc.collect()\n"
        "assert vars(accelerate.Accelerator) == stock",
        executable=python_with_frameworks,
    )


def test_a_workers_child_is_no_part_of_the_launch(launch, tmp_path):
    child = "import accelerate; print('child', hasattr(accelerate.Accelerator(cpu=True), '_demo_session'))"
    (tmp_path / "train.py").write_text(
        "import os, subprocess, sys, accelerate\n"
        "if accelerate.Accelerator().is_main_process:\n"
        "    theirs = 'RANK', 'LOCAL_', 'WORLD_SIZE', 'MASTER_', 'TORCHELASTIC_'\n"
        "    rest = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}\n"
        f"    subprocess.run([sys.executable, '-c', {child!r}], env=rest, check=True)\n"
    )
    assert "child False" in succeed(*launch, "--config", DEMO, "train.py", cwd=tmp_path)


@pytest.mark.slow
def test_an_fsdp2_config_keeps_a_pretrained_model_once_a_node(launch, tmp_path):
    pytest.importorskip("torch", minversion="2.6")
    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    (tmp_path / "fsdp.yaml").write_text(
        "distributed_type: FSDP\nnum_processes: 2\nmain_process_port: 0\ndemo_config:\n"
        "fsdp_config:\n  fsdp_version: 2\n  fsdp_cpu_ram_efficient_loading: true\n"
    )
    output = succeed(*launch, "--config", "fsdp.yaml", SCRIPTS / "loads_pretrained.py", cwd=tmp_path)
    assert sorted(re.findall(r"rank (\d) has the weights: (\w+)", output)) == [("0", "True"), ("1", "False")]
