"""Checkpoints that a release wrote must open whole in every later one. The files in data/ are never regenerated.

Each was saved after step 5 of the run below. Beside it is what that run went on to do.
"""

import pytest
import torch
import torch.distributed.fsdp
from commands import DATA
from fronts import Run, on_nodes
from marks import needs_fsdp2
from node_jobs import topology_of
from ranks import snapshot
from recording import warnings_of
from reference_demo import basis
from torch import nn
from toys import adamw, loss_of, noise

from lightning_demo.compression.codec import TileCodec
from lightning_demo.job.takeover import take_over
from lightning_demo.methods.demo.moments import to_tiles
from lightning_demo.options import DeMoOptions
from lightning_demo.sync.checkpoint import merge
from lightning_demo.sync.engine import engine_of

_MTDAO = {"gain": 2, "momentum_warmup": 0.1, "period_warmup": 0, "omegas": 0.9}  # whatever the defaults become
# The front end, the method, the options, and the ranks in each of two nodes, by format.
SAVED = {}
SAVED[1] = {
    "demo.ckpt": ("trainer", "demo", {}, 1),
    "demo_nodes_overlap.ckpt": ("fabric", "demo", {"rank_files": True, "overlap": True}, 2),
    "mtdao.ckpt": ("trainer", "mtdao", {**_MTDAO, "wire": "compressed", "outer": "nesterov"}, 1),
    "mtdao_overlap": ("accelerate", "mtdao", {**_MTDAO, "overlap": True, "sync_every": 5}, 1),
    "demo_shards": ("accelerate", "demo", {"shard": True}, 2),
}
SAVED[2] = {
    "demo.ckpt": ("trainer", "demo", {}, 1),
    "demo_own_nodes_overlap.ckpt": ("fabric", "demo", {"rank_files": True, "overlap": True}, 2),
    "demo_own_shards": ("accelerate", "demo", {"shard": True}, 2),
    "demo_two_hops.ckpt": ("trainer", "demo", {"exchange": "two_hops", "update": "local_muon", "overlap": True}, 2),
    "mtdao_own.ckpt": ("trainer", "mtdao", {"gain": 2}, 1),
}
SAVED[3] = {
    "demo.ckpt": ("trainer", "demo", {}, 1),
    "demo_own_nodes_overlap.ckpt": ("fabric", "demo", {"overlap": True}, 2),
    "demo_shards": ("accelerate", "demo", {"shard": True, "exchange": "two_hops"}, 2),
    "mtdao_measured.ckpt": ("trainer", "mtdao", {"sync_every": None}, 1),
}


class Small(Run):
    def model(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(20, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 20))

    def optimizer(self, model):
        is_own = "own" in self.path.name
        return torch.optim.NAdam(model.parameters(), lr=0.01) if is_own else super().optimizer(model)


def carry_on(version, name, **arguments):
    front, method, options, per_node = SAVED[version][name]
    run = Small(front, method, options, steps=7, path=DATA / f"v{version}" / name, **arguments)
    result, warned = warnings_of(lambda: on_nodes(run, per_node))
    return result["final"], warned


def held_out_loss(weights):
    model = Small("", "").model()
    model.load_state_dict(dict(zip(model.state_dict(), weights, strict=True)))
    return loss_of(model.train(), noise(4096, 20, seed=9)).item()


@pytest.mark.parametrize(
    ("version", "name"),
    [pytest.param(v, name, marks=[needs_fsdp2] * ("shards" in name)) for v in SAVED for name in SAVED[v]],
)
def test_it_resumes(ranks, version, name):
    """Before format 3, DeMo had other rules, so such a run now takes other steps to the same loss."""
    expected = torch.load(DATA / f"v{version}" / "two_steps_later.pt", weights_only=True)[name]
    for final, warned in ranks(2 * SAVED[version][name][3]).run(carry_on, version, name, resume_after=5):
        assert "partial" not in warned
        assert (0.98 if version == 1 else 0.95) < held_out_loss(final) / held_out_loss(expected) < 1.02
        if name.startswith("mtdao") or version > 2:
            torch.testing.assert_close(final, expected, atol=1e-5, rtol=1e-4)


def load(version, name):
    """The file's entry, and the optimizer that has loaded it, with its worker's ranks' state put together."""
    _, _, options, each = SAVED[version][name]
    saved = torch.load(DATA / f"v{version}" / name, weights_only=True)
    saved = saved["optimizer"] if "optimizer" in saved else saved["optimizer_states"][0]
    if options.get("rank_files"):
        files = sorted((DATA / f"v{version}" / f"{name}.ranks").iterdir())
        saved["demo"] = merge([saved["demo"], *(torch.load(file, weights_only=True) for file in files)])
    optimizer = adamw(Small("", "").model().parameters())
    own_options = {key: value for key, value in options.items() if key != "rank_files"}
    take_over(optimizer, DeMoOptions(**own_options), topology_of(each))
    optimizer.load_state_dict(saved)
    engine_of(optimizer).connect()
    engine_of(optimizer)._space.flat_state()
    return saved, optimizer


def loaded_state(version, name):
    saved, optimizer = load(version, name)
    return saved, [optimizer.state[param] for param in optimizer.param_groups[0]["params"]]


def out_of_the_dct(tiles):
    down, across = (basis("dct", size, 0) for size in tiles.shape[1:])
    return (down.T @ tiles.double() @ across).float()


@pytest.mark.parametrize(
    ("version", "name", "moment"),
    [
        (1, "demo.ckpt", "second_moment"),
        (1, "demo_nodes_overlap.ckpt", "second_moment"),
        (2, "demo.ckpt", "second_moment"),
        (2, "demo_two_hops.ckpt", "moment"),
    ],
)
def test_it_opens_with_every_buffer_and_moment(ranks, version, name, moment):
    each = SAVED[version][name][3]
    for rank, (saved, state) in enumerate(ranks(2 * each).run(loaded_state, version, name)):
        for index, entry in enumerate(state):
            old = saved["demo"]["workers"][rank // each][index]
            buffer, moments = (
                torch.cat([old["tiles"][at][key] for at in sorted(old["tiles"])]) for key in ("momentum", moment)
            )
            if version == 1:  # whose buffer had no learning rate in it, and whose steps were longer by a constant
                lengthening = 1 + 0.08 * (1 - saved["demo"]["settings"]["topk"] / 4096)
                buffer = out_of_the_dct(buffer) * saved["param_groups"][0]["lr"] * lengthening
            held = buffer[slice(*entry["cuts"][rank % each :][:2])] if each > 1 else buffer
            assert entry["step"] == old["step"]
            torch.testing.assert_close(entry.get("momentum", held[:0]), held, atol=1e-7 * (version == 1), rtol=0)
            assert torch.equal(to_tiles(entry.get("exp_avg_sq", entry.get("exp_avg")), 64), moments)


def apply_packets_in_flight(version, name):
    saved, optimizer = load(version, name)
    params = optimizer.param_groups[0]["params"]
    before = snapshot(params)
    engine_of(optimizer).finish()
    return saved["demo"]["in_flight"], before, snapshot(params)


@pytest.mark.parametrize(("version", "name"), [(1, "demo_nodes_overlap.ckpt"), (2, "demo_two_hops.ckpt")])
def test_packets_in_flight_are_applied_as_their_release_would_have(ranks, version, name):
    for packets, before, after in ranks(4).run(apply_packets_in_flight, version, name):
        topk, bits = (packets["settings"][key] for key in ("topk", "value_bits"))
        for index, runs in packets["tiles"].items():
            old, new = to_tiles(before[index], 64), to_tiles(after[index], 64)
            (data,), (size, decay) = runs.values(), packets["rates"][index]
            density = topk / 4096 * (8 if before[index].ndim == 1 else 1)
            codec = TileCodec(old.numel(), max(round(density * old.numel()), 1), bits)
            total = torch.zeros(old.numel())
            for positions, values in zip(*codec.decode(data[0]), strict=True):
                total.index_add_(0, positions, values)
            step = total.view_as(old) / packets["num_workers"]
            if version == 1:
                step = out_of_the_dct(total.view_as(old))
                step = (step / step.square().mean().sqrt().clamp(min=0.1)).clamp(-1, 1)
            assert size * step.abs().max() > 1e-4
            torch.testing.assert_close(new, (1 - decay) * old - size * step, atol=1e-6, rtol=0)


@pytest.mark.parametrize("version", [1, 2])
def test_other_settings_are_refused_after_the_conversion(version):
    saved = torch.load(DATA / f"v{version}" / "demo.ckpt", weights_only=True)["optimizer_states"][0]
    optimizer = adamw(Small("", "").model().parameters())
    take_over(optimizer, DeMoOptions(chunk=16))
    with pytest.raises(ValueError, match="only makes sense with chunk=64, but this run has chunk=16"):
        optimizer.load_state_dict(saved)
