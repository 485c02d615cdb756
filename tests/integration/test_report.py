"""The whole bill: the script's own collectives, the time and money that were saved, and the report's files."""

import json
import re
from datetime import date, datetime
from html.parser import HTMLParser
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from fronts import Run, accelerator, become_nodes, forget_accelerate, on_nodes, strategy
from marks import mostly_slow
from ranks import identical, rank, snapshot
from torch.utils.data import DataLoader
from toys import adamw, loss_of, network, own_batches

from accelerate_plugin import MTDAOPlugin
from accelerate_plugin.config import parse_block
from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import FIELDS, JobFacts
from lightning_demo.options.job import JobOptions
from lightning_demo.report.files import write_files
from lightning_demo.report.history import History
from lightning_demo.report.report import Report
from lightning_demo.sync import link
from lightning_demo.units import show_count


class Chatty(Run):
    def loss(self, model, batch, step):
        dist.all_reduce(torch.zeros(250))
        return super().loss(model, batch, step)


def report_of(run):
    result = on_nodes(run)
    if run.front != "trainer" and rank() == 0:  # their reports are written as the process ends
        (run.host._demo_session.savings if run.front == "accelerate" else run.host.strategy._savings).write_report()
    return result


@pytest.mark.parametrize(
    ("front", "method"), mostly_slow([("trainer", "demo"), ("fabric", "mtdao"), ("accelerate", "demo")], every=2)
)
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
    page = (tmp_path / "new" / "Run.html").read_text()
    assert page.index(report["summary"]) < page.index("<svg") < page.index("<table")
    name = "_Module" if front == "trainer" else "Sequential"
    count = sum(param.numel() for param in network().parameters())
    assert report["summary"].startswith(f"In training {name} ({show_count(count)} parameters) on 2 nodes ")


class Validating(Run):
    def callbacks(self):
        return [pl.callbacks.LambdaCallback(on_validation_end=self.note, on_train_batch_start=self.leave_the_host)]

    def note(self, trainer, module):
        self.losses.append({"steps": trainer.global_step, "value": float(trainer.callback_metrics["loss"])})

    def leave_the_host(self, trainer, module, *_):
        """Lightning puts a logged number on the module's device, from where nothing could read it back."""
        module.log("in training", torch.ones(()))
        module._device = torch.device("meta")


def test_validation_is_in_the_report_and_no_figure_goes_to_the_device(ranks, tmp_path):
    first = ranks(4).run(report_of, Validating("trainer", "demo", {"report": tmp_path / "run"}, 4, evaluate_every=2))[0]
    validated = [each for each in first["losses"] if isinstance(each, dict)]
    assert [each["steps"] for each in validated] == [2, 4]
    assert json.loads((tmp_path / "run.json").read_text())["validation"] == {"loss": validated}
    assert "Validation (loss)" in (tmp_path / "run.html").read_text()
    assert first["figures"]["comm/savings"].device.type == "cpu"


def log_under_accelerate(path):
    become_nodes()
    host = accelerator("demo", {"report": path} if rank() == 0 else {})
    net = network()
    model, optimizer = host.prepare(net, adamw(net.parameters()))
    host.backward(loss_of(model, own_batches(1)[0]))
    optimizer.step()
    host.log({"train_loss": 3.0, "eval_loss": torch.tensor(2.0), "val/acc": 0.5, "interval": 9, "val_text": "a"})
    host._demo_session.savings.write_report()


def test_under_accelerate_the_names_say_what_is_validation(ranks, tmp_path):
    ranks(4).run(log_under_accelerate, tmp_path / "run")
    found = json.loads((tmp_path / "run.json").read_text())["validation"]
    assert found == {"eval_loss": [{"steps": 1, "value": 2.0}], "val/acc": [{"steps": 1, "value": 0.5}]}


def measured_by_a_simulated_clock(ranks_per_worker, rates):
    """The transfers are real. The clock moves by what they would take from worker to worker at these ``rates``."""
    topology, now = Topology.form(ranks_per_worker), [0.0]
    start_exchanges = topology.replicate.start_exchanges

    def timed(exchanges, device):
        def on_the_link(all_to_all):
            def one_round(data, to_each, from_each):
                bits = [(8 * ranks_per_worker * nbytes, to) for to, nbytes in enumerate(to_each)]
                now[0] += 0.04 + max(each / 0.94 / rates.get((topology.worker, to), 1e10) for each, to in bits)
                return all_to_all(data, to_each, from_each)

            return exchanges(one_round)

        return start_exchanges(on_the_link, device)

    topology.replicate.start_exchanges = timed
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(link, "time", SimpleNamespace(perf_counter=lambda: now[0]))
        return [link.measure_link(topology, torch.device("cpu"), most) for most in (1 << 20, 1 << 12)]


@pytest.mark.parametrize(("ranks_per_worker", "rates"), [(1, {(1, 2): 2e7}), (2, {(0, 1): 5e7, (1, 0): 2e7})])
def test_the_link_is_the_slowest_hop_in_its_slower_direction(ranks, ranks_per_worker, rates):
    results = ranks(4).run(measured_by_a_simulated_clock, ranks_per_worker, rates)
    full, short = results[0]
    assert results == [results[0]] * 4
    assert full.link == pytest.approx((2e7, 0.04), rel=0.01)
    assert (full.is_rough, short.is_rough) == (False, True)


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
    assert re.search(r"time saved against DDP \(estimate\) +2\.19 h +7\.9 s", table)
    assert re.search(r"money saved \(estimate\) +79\.00", table)
    assert "computing" not in table
    assert re.search(r"time lost against DDP \(estimate\) +1\.63 min", hour_long_run(link=(1e11, 0)).table())
    assert "estimate" not in hour_long_run().table()


def test_the_opening_sentence_says_what_was_saved_or_lost_and_when():
    def summary(resumed_at=0, **facts):
        report = hour_long_run(
            model="GPT", parameters=293_750_000, started_at=datetime(2026, 3, 1).timestamp(), **facts
        )
        report.ended_on, report.resumed_at = date(2026, 3, 2), resumed_at
        return report.summary()

    assert summary(link=(1e9, 0), price=18) == (
        "In training GPT (294M parameters) on 2 nodes from 1 March 2026 to 2 March 2026, MT-DAO saved about 2.19 h,"
        " 79.00 in node costs and 2.33 TB of network traffic, compared with standard data-parallel training (DDP)."
    )
    assert "saved 2.33 TB of network traffic, but lost about 1.63 min, compared" in summary(link=(1e11, 0))
    assert "on 2 nodes up to 2 March 2026" in summary(resumed_at=500)


def test_names_from_the_job_stay_text_and_the_page_loads_nothing(tmp_path, monkeypatch):
    name, tags, texts = '<img src=x onerror="alert(1)">&amp;', [], []
    monkeypatch.setattr("sys.argv", [name])
    report = hour_long_run(link=(1e9, 0), model=name)
    report.validation = {name: [(1, float("nan")), (2, 1.0)]}
    report.script_lines = {name: {"script_collectives": 1, "script_bytes": 1, "script_seconds": 1}}
    report.history = [{**report.totals, "steps": step, "loss": loss} for step, loss in ((1, 2.0), (2, float("nan")))]
    write_files(report, str(tmp_path / "report"))
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.append((tag, attributes)), texts.append
    parser.feed((tmp_path / "report.html").read_text())
    assert sum(name in text for text in texts) == 7  # title, heading, sentence, axis, key, script and line
    assert not [tag for tag, attributes in tags if tag == "script" or {"src", "href"} & dict(attributes).keys()]
    assert json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)["history"][1]["loss"] is None


def test_a_report_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="could not be written"):
        write_files(hour_long_run(), str(tmp_path / "file" / "report"))


def test_a_long_history_stays_short_and_keeps_its_mean():
    history = History()
    for step in range(1, 4097):
        history.add(dict.fromkeys(FIELDS, step), [torch.tensor(float(step))])
        history.add_validation(step, {"loss": step})
    points, validation = history.points(), history.validation["loss"]
    assert len(validation) <= 400
    assert (validation[0], validation[-1]) == ((1, 1), (4096, 4096))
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
    net = network()
    model, optimizer, batches = host.prepare(
        net, adamw(net.parameters()), DataLoader(own_batches(16).flatten(0, 1), batch_size=2)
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
