"""The launcher's reading of config files, up to the point where Accelerate's own launch_command takes over."""

import json
import os

import pytest
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from accelerate.commands.launch import launch_command_parser

from accelerate_plugin.launcher import _launch
from lightning_demo.options import switch

CLEAN = """\
distributed_type: MULTI_GPU
num_processes: 2
use_cpu: true
mixed_precision: 'no'
demo_config:
  method: demo
  topk: 32
  alpha: 0.001
  transform: dct
"""
SHARDED = f"""{CLEAN.replace("MULTI_GPU", "FSDP")}\
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_transformer_layer_cls_to_wrap: GPT2Block
  fsdp_offload_params: false
"""


def launch(folder, content, *flags, name="demo.yaml"):
    """The config that Accelerate would read, and what the workers would be told."""
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def inspect(args):
        told = os.environ.get("LIGHTNING_DEMO_LAUNCH")
        return load_config_from_file(args.config_file).to_dict(), told and json.loads(told), args.cpu

    return _launch(inspect, launch_command_parser().parse_args(["--config", str(path), *flags, "train.py"]))


def test_clean_file(tmp_path):
    config, told, _ = launch(tmp_path, CLEAN)
    assert (config["distributed_type"], told["processes"], told["on_cpu"]) == ("MULTI_GPU", 2, True)
    assert (told["options"]["topk"], told["options"]["alpha"]) == (32, 0.001)
    assert "LIGHTNING_DEMO_LAUNCH" not in os.environ


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", "'0.001'").replace("32", '"32"').replace(": 2", ': "2"').replace("true", "'True'"),
        CLEAN.replace("32", "32.0"),
        CLEAN.replace(": demo", ": DeMo").replace("dct", "DCT").replace("MULTI_GPU", "multi_gpu"),
        CLEAN.replace("'no'", "no"),
        CLEAN.replace("'no'", "NO"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  # a comment\n\n"),
        CLEAN.replace("  method: demo\n", "") + "  beta:\n  preset: None\n",
        CLEAN.replace("MULTI_GPU", "MULTI_CPU"),
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        ("# caf\xe9\n" + CLEAN).encode("cp1252"),
    ],
)
def test_other_spellings_give_the_clean_result(tmp_path, content):
    assert launch(tmp_path, content) == launch(tmp_path, CLEAN)


def test_an_fsdp2_config_becomes_the_shard_option(tmp_path):
    assert launch(tmp_path, SHARDED) == launch(tmp_path, CLEAN + "  shard: GPT2Block\n")
    assert launch(tmp_path, SHARDED)[1]["options"]["shard"] == ["GPT2Block"]


def test_mtdao_with_lists(tmp_path):
    block = (
        "demo_config:\n  method: MT-DAO\n  betas: [9e-1, '0.999']\n  omegas: [0.3, 0.6]\n  momenta_every: [8, Never]"
    )
    told = launch(tmp_path, CLEAN.partition("demo_config")[0] + block)[1]
    assert (told["method"], told["options"]["betas"]) == ("mtdao", [0.9, 0.999])
    assert told["options"]["momenta_every"] == [8, "never"]


def test_json(tmp_path):
    assert launch(tmp_path, json.dumps(yaml.safe_load(CLEAN)), name="demo.json") == launch(tmp_path, CLEAN)


@pytest.mark.parametrize("block", ["demo_config:", "demo_config: {}", "demo_config:\n  # topk: 8"])
def test_empty_block_is_the_defaults(tmp_path, block):
    assert launch(tmp_path, CLEAN.partition("demo_config")[0] + block)[1]["options"]["chunk"] == 64


def test_flags_override_the_file_and_cpu_keeps_its_processes(tmp_path):
    config, told, cpu_flag = launch(tmp_path, CLEAN.replace("use_cpu: true\n", ""), "--cpu", "--num_processes=3")
    assert (config["distributed_type"], told["processes"], told["on_cpu"], cpu_flag) == ("MULTI_GPU", 3, True, False)


def test_file_without_the_block_is_passed_on_untouched(tmp_path):
    config, told, _ = launch(tmp_path, "# no demo_config here\ndistributed_type: MULTI_CPU\nnum_processes: 2\n")
    assert (config["distributed_type"], told) == ("MULTI_CPU", None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("topk", "top_k"), "'top_k'. Did you mean 'topk'"),
        (CLEAN.replace("topk", "TopK"), "'TopK'. Did you mean 'topk'"),
        (CLEAN.replace("method", "methd"), "Did you mean 'method'"),
        (CLEAN.replace("num_processes", "num_proceses"), "Did you mean 'num_processes'"),
        (CLEAN.replace("demo_config", "demo-config"), "Did you mean 'demo_config'"),
        (CLEAN.replace("demo_config", "dmo_config"), "Did you mean 'demo_config'"),
        (
            CLEAN.replace("  topk", "topk").replace("  alpha: 0.001\n  transform: dct\n", ""),
            "Indent it under demo_config",
        ),
        ("distributed_type: 'NO'\ndynamo_config:\n  demo_config:\n", "demo_config is indented under dynamo_config"),
        (CLEAN.replace("  topk", "\ttopk"), "(?s)spaces, not tabs.*line 7"),
        (CLEAN + "  topk: 8\n", "topk is set twice, again on line 10"),
        (CLEAN.replace(": demo", ": diloco"), "method must be one of 'demo'"),
        (CLEAN.replace("0.001", "0,5"), "alpha must be a number from 0 to 1, got '0,5'"),
        (CLEAN.replace("32", "yes"), "topk must be a whole number"),
        (CLEAN.partition("demo_config")[0] + "demo_config: false", "must hold `key: value` lines"),
        (CLEAN.replace("MULTI_GPU", "DEEPSPEED"), "cannot be combined with DeepSpeed"),
        (CLEAN.replace("MULTI_GPU", "MEGATRON_LM"), "cannot be combined with Megatron-LM"),
        (CLEAN.replace("MULTI_GPU", "FSDP"), "cannot be combined with FSDP1"),
        (SHARDED.replace("params: false", "params: true"), "no equivalent of `fsdp_offload_params: True`"),
        (CLEAN + "  shard: 3\n", "shard must be true, false or the class names"),
        (CLEAN.replace(": demo", ": mtdao"), "is an option of `method: demo`, but the method is mtdao"),
        (CLEAN.replace("MULTI_GPU", "NO"), "would start one process, not 2"),
        (CLEAN.replace("MULTI_GPU", "multigpu"), "Did you mean 'MULTI_GPU'"),
        (CLEAN.replace("num_processes: 2\n", ""), "num_processes.*It is missing"),
        (CLEAN.replace("num_processes: 2", "num_processes: two"), "num_processes must be a whole number"),
        ("num_machines: 2\nmain_process_port: 0\n" + CLEAN, "cannot agree on `main_process_port: 0`"),
        ("num_machines: 3\n" + CLEAN, r"multiple of num_machines \(3\)"),
    ],
)
def test_bad_file_names_the_cause(tmp_path, content, message):
    with pytest.raises(SystemExit, match=message) as raised:
        launch(tmp_path, content)
    assert "demo.yaml" in str(raised.value)


def test_refused_flag(tmp_path):
    with pytest.raises(SystemExit, match="DeepSpeed"):
        launch(tmp_path, CLEAN, "--use_deepspeed")


ALIASES = "[&a0 [1,1,1,1,1,1,1,1,1]" + "".join(f", &a{n + 1} [{','.join([f'*a{n}'] * 9)}]" for n in range(8)) + "]"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("chunk: " + "[" * 2000 + "]" * 2000, "nested more than 16 levels"),
        ("chunk: &a [*a]", "refers to itself"),
        (f"chunk: {ALIASES}", "more than 2000 keys and values"),
        ("# a comment\n" * 30_000, "larger than 256 KiB"),
        ("update: " + "x" * 100_000, "update must be one of"),
        ("gain: 1e300", "gain must be a number from"),
        ("chunk: 'open", "cannot be parsed"),
    ],
    ids=range(7),
)
def test_an_absurd_file_is_refused_in_one_line(tmp_path, line, message):
    with pytest.raises(SystemExit, match=message) as refusal:
        launch(tmp_path, f"{CLEAN}  {line}\n")
    assert "\n" not in str(refusal.value)
    assert len(str(refusal.value)) < 1000


def test_a_file_with_only_the_block_takes_the_rest_from_the_flags(tmp_path):
    config, told, _ = launch(tmp_path, "demo_config:\n  method: mtdao\n", "--num_processes=2", "--cpu")
    assert (config["distributed_type"], told["processes"], told["method"]) == ("MULTI_GPU", 2, "mtdao")


def test_parallelism_is_refused_at_launch(tmp_path):
    pytest.importorskip("accelerate.parallelism_config")
    with pytest.raises(SystemExit, match="cannot be combined with `parallelism_config_tp_size: 2`"):
        launch(
            tmp_path, f"{CLEAN}parallelism_config:\n  parallelism_config_cp_size: 1\n  parallelism_config_tp_size: 2\n"
        )


@pytest.mark.parametrize(
    ("value", "content", "expected"),
    [("MT-DAO", "", ("mtdao", 512)), ("a.yaml", CLEAN, ("demo", 32)), ("a.yaml", "topk: 8\n", ("demo", 8))],
    ids=["name", "config", "options"],
)
def test_the_environment_variable_names_a_method_or_a_file(tmp_path, monkeypatch, value, content, expected):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIGHTNING_DEMO", value)
    (tmp_path / "a.yaml").write_text(content)
    options, _ = switch.read_options()
    assert (options.method, options.topk) == expected


def test_a_bad_environment_variable_is_named(monkeypatch):
    monkeypatch.setenv("LIGHTNING_DEMO", "dmeo")
    with pytest.raises(SystemExit, match="LIGHTNING_DEMO=dmeo: Set it to .* Did you mean 'demo'"):
        switch.read_options()
