"""Under MT-DAO a script sees one model between steps, and what it writes to that model stands."""

import copy
from dataclasses import dataclass

import lightning.pytorch as pl
import pytest
import torch
from fronts import FRONTS, PERIOD, OverflowsOnce, Run, accelerator, on_nodes
from marks import mostly_slow, needs_fsdp2
from own_optimizers import build, case
from ranks import collectives, identical, rank, snapshot
from recording import warnings_of
from toys import adamw, loss_of, network, own_batches


@dataclass
class Writing(Run):
    """``evaluated`` has the weights of each training pass."""

    how: str = ""

    def model(self):
        self.start = network(seed=7)
        return super().model()

    def loss(self, model, batch, step):
        loss = super().loss(model, batch, step)
        self.evaluated.append(snapshot(self.net.parameters()))
        return loss

    @torch.no_grad()
    def after_step(self, step):
        pairs = list(zip(self.net.parameters(), self.start.parameters(), strict=True))
        if self.how == "prune" and step >= 5:
            self.net[0].weight.data[::2] = 0
        for param, start in pairs if step == 5 else ():
            if self.how == "copy":
                param.copy_(start)
            elif self.how == "replace":
                param.data = start.clone()
            elif self.how == "same values":
                param.copy_(param.clone())
            elif self.how == "differently":
                param.copy_(start + rank())
        if step == 5 and self.how == "copy":  # so that whatever moves the weights from here on comes from before
            self.stepper.param_groups[0]["lr"] = 0.0


@pytest.mark.parametrize(
    ("front", "options"),
    [
        ("trainer", {}),
        ("fabric", {"wire": "compressed", "outer": "nesterov"}),
        ("accelerate", {"overlap": True, "sync_every": 6}),
    ],
    ids=str,
)
def test_nothing_that_was_under_way_lands_on_weights_that_were_put_back(ranks, front, options):
    for result in ranks(2).run(Writing(front, "mtdao", options, how="copy")):
        assert identical(result["final"], snapshot(network(seed=7).parameters()))


@pytest.mark.parametrize("how", ["replace", "same values"])
def test_the_next_pass_runs_on_what_was_written(ranks, how):
    for result in ranks(2).run(Writing("fabric", "mtdao", how=how)):
        written = snapshot(network(seed=7).parameters()) if how == "replace" else result["history"][PERIOD - 1]
        assert identical(result["evaluated"][6], written)


def test_a_mask_that_is_applied_after_every_step_holds_and_the_rest_learns(ranks):
    first, second = ranks(2).run(Writing("accelerate", "mtdao", steps=15, how="prune"))
    assert identical(first["final"], second["final"])
    assert not first["final"][0][::2].any()
    kept = [weights[0][1::2] for weights in first["history"][2 * PERIOD :]]
    assert not any(map(torch.equal, kept, kept[1:]))


def test_where_the_ranks_write_different_values_rank_0s_stand(ranks):
    (first, warned), (second, _) = ranks(2).run(warnings_of, Writing("fabric", "mtdao", how="differently"))
    assert "different values to the weights" in warned
    assert identical(first["final"], second["final"])
    torch.testing.assert_close(first["final"], snapshot(network(seed=7).parameters()), atol=0.15, rtol=0)


@pytest.mark.parametrize("front", FRONTS)
def test_between_steps_all_ranks_hold_the_same_weights_and_train_on_their_own(ranks, front):
    first, second = ranks(2).run(Writing(front, "mtdao"))
    assert all(map(identical, first["history"], second["history"]))
    are_equal = list(map(identical, first["evaluated"], second["evaluated"]))
    assert are_equal == [step % PERIOD == 0 for step in range(10)]


class ExportingAtEpochEnd(Run):
    def callbacks(self):
        def export(trainer, module):
            self.evaluated.append(snapshot(module.state_dict().values()))

        return [pl.callbacks.LambdaCallback(on_train_epoch_end=export)]


def test_the_end_of_an_epoch_has_every_step(ranks):
    for result in ranks(2).run(ExportingAtEpochEnd("trainer", "mtdao")):
        assert identical(result["evaluated"][0], result["final"])
        assert not identical(result["history"][-1], result["final"])


def roll_out_and_train(trains_in_eval_mode):
    """As in PPO and DPO: a pass without gradients comes before the training pass, and another before its backward."""
    host, model, batches = accelerator("mtdao", {"sync_every": 100}), network(), own_batches(6)
    teacher = copy.deepcopy(model)
    model, optimizer = host.prepare(model, adamw(model.parameters()))
    for step, batch in enumerate(batches):
        with torch.no_grad():
            rolled_out = loss_of(model.eval(), batch) if step % 3 == 0 else None
        with collectives() as names:
            loss = loss_of(model.train(not trains_in_eval_mode), batch)
            with torch.no_grad():
                reference = loss_of(model.eval(), batch)
                teacher(batch)
            host.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        assert not names
        assert reference == loss
        assert rolled_out is None or rolled_out == loss
    # A script that trains in train() mode may evaluate without no_grad.
    with torch.set_grad_enabled(not trains_in_eval_mode):
        return [model.eval()(torch.ones(20)).detach()]


@pytest.mark.parametrize("trains_in_eval_mode", [False, True])
def test_passes_with_no_step_between_them_see_the_same_weights(ranks, trains_in_eval_mode):
    assert identical(*ranks(2).run(roll_out_and_train, trains_in_eval_mode))


class Freeing(torch.optim.RMSprop):
    def step(self, closure=None):
        loss = super().step(closure)
        self.zero_grad()
        return loss


@dataclass
class Measured(OverflowsOnce):
    """With the default period, and an overflow while the gradients are still shared."""

    cls: type = torch.optim.AdamW

    def optimizer(self, model):
        return self.cls(model.parameters(), lr=0.002)


@pytest.mark.parametrize(
    ("front", "per_node", "arguments"),
    mostly_slow(
        [
            ("trainer", 1, {"fp16": True, "cls": Freeing}),
            pytest.param("fabric", 2, {"norm": True, "options": {"shard": True}}, marks=needs_fsdp2),
        ],
        every=2,
    ),
    ids=str,
)
def test_the_default_learns_lengthens_its_period_and_resumes_exactly(ranks, tmp_path, front, per_node, arguments):
    options = {"sync_every": None, **arguments.get("options", {})}
    common = arguments | {"options": options, "steps": 48, "path": tmp_path / "saved", "keeps_history": False}
    whole, resumed = (
        ranks(2 * per_node).run(on_nodes, Measured(front, "mtdao", **common, **when), per_node)
        for when in ({"save_after": (41,)}, {"resume_after": 41})
    )
    assert identical(*(result["final"] for result in (*whole, *resumed)))
    assert sum(whole[0]["losses"][-8:]) < 0.9 * sum(whole[0]["losses"][:8])
    assert whole[0]["figures"]["mtdao/period"] > 1


class ScheduleFree(Run):
    def optimizer(self, model):
        self.inner = build("schedulefree.AdamWScheduleFree", model.parameters())
        return self.inner

    def after_step(self, step):
        if step == 5:
            self.inner.eval()
            self.evaluated.append(snapshot(self.net.state_dict().values()))
            self.inner.train()


@pytest.mark.parametrize("name", [case("schedulefree.AdamWScheduleFree")])
def test_a_schedule_free_optimizer_needs_no_barrier_before_its_eval(ranks, name):
    first, second = ranks(2).run(ScheduleFree("accelerate", "mtdao"))
    assert identical(first["evaluated"][0], second["evaluated"][0])
    assert not identical(first["evaluated"][0], first["history"][5])
