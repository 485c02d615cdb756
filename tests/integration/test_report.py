"""The whole bill: the script's own collectives, the time and money that were saved, and the report's files."""

import json
import re
from html.parser import HTMLParser

import pytest
import torch
import torch.distributed as dist
from fronts import Run, accelerator, become_nodes, forget_accelerate, on_nodes, strategy
from ranks import identical, rank, snapshot
from torch.utils.data import DataLoader
from toys import adamw, loss_of, network, own_batches

from accelerate_plugin import MTDAOPlugin
from accelerate_plugin.config import parse_block
from lightning_demo.distributed.traffic import FIELDS, JobFacts
from lightning_demo.options.job import JobOptions
from lightning_demo.report.history import History
from lightning_demo.report.report import Report


class Chatty(Run):
    def loss(self, model, batch, step):
        dist.all_reduce(torch.zeros(250))
        return super().loss(model, batch, step)


def report_of(run):
    result = on_nodes(run)
    if run.front != "trainer" and rank() == 0:  # their reports are written as the process ends
        (run.host._demo_session.savings if run.front == "accelerate" else run.host.strategy._savings).write_report()
    return result


@pytest.mark.parametrize(("front", "method"), [("trainer", "demo"), ("fabric", "mtdao"), ("accelerate", "demo")])
def test_the_report_has_the_loss_the_link_and_the_line_of_each_collective(ranks, tmp_path, front, method):
    run = Chatty(front, method, {"report": tmp_path / "new" / "Run.html", "price": 30})
    first = ranks(4).run(report_of, run)[0]
    report = json.loads((tmp_path / "new" / "Run.json").read_text())
    (counted,) = report["script_collectives"]
    assert counted["line"].endswith(f"test_report.py:{Chatty.loss.__code__.co_firstlineno + 1}")
    # From the first step on. A ring of 4 ranks takes 6 rounds, and moves the tensor one and a half times.
    assert counted["script_collectives"] == first["figures"]["comm/script_collectives"] == 9
    assert counted["script_bytes"] == 9 * (1500 + 6 * 150)
    assert counted["script_seconds"] > 0
    assert report["savings_with_script"] == pytest.approx(float(first["figures"]["comm/savings_with_script"]))
    assert report["savings_with_script"] < report["savings"]
    assert [point["loss"] for point in report["history"]] == pytest.approx(first["losses"])
    assert report["link"]["bits_a_second"] > 0
    assert report["estimate"]["money_saved"] == pytest.approx(report["estimate"]["seconds_saved"] * 2 * 30 / 3600)
    assert (tmp_path / "new" / "Run.html").read_text().count("<svg") == 3


class WithinTheNode(Run):
    def loss(self, model, batch, step):
        if not step:
            self.group = dist.new_subgroups(2)[0]
        dist.all_reduce(torch.zeros(1), group=self.group)
        return super().loss(model, batch, step)


def test_collectives_within_a_node_and_our_own_are_not_the_scripts_bill(ranks):
    figures = ranks(4).run(on_nodes, WithinTheNode("fabric", "demo", {"exchange": "two_hops"}))[0]["figures"]
    assert "comm/savings" in figures
    assert not [name for name in figures if "script" in name]


def hour_long_run(**facts):
    """1000 steps of 3 s, of which 0.1 s is waiting. DDP would send 1.175 GB in each, which takes 10 s at 1 Gbit/s."""
    totals = {"steps": 1000, "timed_steps": 999, "elapsed_seconds": 999 * 3.1, "wait_seconds": 100}
    totals |= {"sent_bytes": 1e10, "ddp_bytes": 1.175e12}
    return Report("MT-DAO", 2, dict.fromkeys(FIELDS, 0) | totals, JobFacts(nodes=2, **facts))


def test_the_estimate_lets_ddp_overlap_its_backward_pass():
    table = hour_long_run(link=(1e9, 0), price=18).table()
    assert re.search(r"time saved against DDP \(estimate\) +2\.19 h +7\.90 s", table)
    assert re.search(r"money saved \(estimate\) +79\.00", table)
    assert "computing" not in table
    assert re.search(r"time lost against DDP \(estimate\) +97\.77 s", hour_long_run(link=(1e11, 0)).table())
    assert "estimate" not in hour_long_run().table()


def test_names_from_the_job_stay_text_and_the_page_loads_nothing(tmp_path, monkeypatch):
    name, tags, texts = '<img src=x onerror="alert(1)">&amp;', [], []
    monkeypatch.setattr("sys.argv", [name])
    report = hour_long_run(link=(1e9, 0))
    report.script_lines = {name: {"script_collectives": 1, "script_bytes": 1, "script_seconds": 1}}
    report.history = [{**report.totals, "steps": step, "loss": loss} for step, loss in ((1, 2.0), (2, float("nan")))]
    report.write(str(tmp_path / "report"))
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.append((tag, attributes)), texts.append
    parser.feed((tmp_path / "report.html").read_text())
    assert sum(name in text for text in texts) == 3
    assert not [tag for tag, attributes in tags if tag == "script" or {"src", "href"} & dict(attributes).keys()]
    assert json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)["history"][1]["loss"] is None


def test_a_report_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="could not be written"):
        hour_long_run().write(str(tmp_path / "file" / "report"))


def test_a_long_history_stays_short_and_keeps_its_mean():
    history = History()
    for step in range(1, 4097):
        history.add(dict.fromkeys(FIELDS, step), [torch.tensor(float(step))])
    points = history.points()
    assert len(points) == 256
    assert (points[-1]["steps"], points[-1]["loss"]) == (4096, 4096 - 7.5)


def test_options():
    assert parse_block({"report": "Out/Run", "price": "2.5"})[1] == JobOptions(report="Out/Run", price=2.5)
    for name, value in (("price", -1), ("report", True), ("report", "s3://bucket/report"), ("local_metrics", 1)):
        with pytest.raises(ValueError, match=f"{name} must be"):
            JobOptions(**{name: value})
    with pytest.raises(TypeError, match="local_metrics is for Accelerate"):
        strategy("demo", local_metrics=True)


def gather_in_a_loop():
    become_nodes()
    host = accelerator("mtdao", {"local_metrics": True})
    model, optimizer, batches = host.prepare(
        net := network(), adamw(net.parameters()), DataLoader(own_batches(16).flatten(0, 1), batch_size=2)
    )
    own, seen = torch.tensor(rank()), {}
    for batch in batches:
        host.backward(loss_of(model, batch))
        optimizer.step()
        seen = {"metric": host.gather_for_metrics({"a": own})["a"], "may train": host.gather(own)}
        with torch.no_grad():
            seen["evaluation"] = host.gather_for_metrics(own)
        break
    return {name: values.tolist() for name, values in seen.items()}


def test_only_a_training_steps_metrics_stay_in_the_node(ranks):
    everyone = [0, 1, 2, 3]
    assert ranks(4).run(gather_in_a_loop)[3] == {"metric": [2, 3, 2, 3], "may train": everyone, "evaluation": everyone}


def train_with_trl(kind, folder, local_metrics):
    import datasets
    import tiny_gpt2
    import trl

    class Trainer(getattr(trl, f"{kind}Trainer")):
        def create_accelerator_and_postprocess(self):  # as LIGHTNING_DEMO does, since DPO prepares a model at once
            super().create_accelerator_and_postprocess()
            MTDAOPlugin(sync_every=2, local_metrics=local_metrics).attach(self.accelerator)

    forget_accelerate()
    texts = [" ".join(["the", "I", "and", "to", "of"][(row * at) % 5] for at in range(8)) for row in range(32)]
    columns = {"text": texts} if kind == "SFT" else {"prompt": ["I to "] * 32, "chosen": texts, "rejected": texts[::-1]}
    settings = {"max_steps": 4, "per_device_train_batch_size": 2, "learning_rate": 0.01, "use_cpu": True, "bf16": False}
    settings |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "gradient_checkpointing": False}
    trainer = Trainer(
        tiny_gpt2.GPT2LMHeadModel.from_pretrained(folder),
        args=getattr(trl, f"{kind}Config")(str(folder / "out"), **settings),
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tiny_gpt2.PreTrainedTokenizerFast.from_pretrained(folder, eos_token=".", pad_token="?"),
        **({"ref_model": tiny_gpt2.GPT2LMHeadModel.from_pretrained(folder)} if kind == "DPO" else {}),
    )
    trainer.train()
    lines = trainer.accelerator._demo_session.savings._script_lines
    return snapshot(trainer.model.parameters()), sum(
        each["script_collectives"] for line, each in lines.items() if "trl/" in line
    )


@pytest.mark.parametrize(("kind", "least_a_step"), [("SFT", 3), ("DPO", 10)])
def test_trl_trains_the_same_without_its_gathers(ranks, tmp_path, kind, least_a_step):
    pytest.importorskip("trl")
    pytest.importorskip("tiny_gpt2").write(tmp_path)
    (expected, before), (weights, after) = (ranks(2).run(train_with_trl, kind, tmp_path, on)[0] for on in (False, True))
    assert before >= 3 * least_a_step
    assert after == 0
    assert identical(weights, expected)
