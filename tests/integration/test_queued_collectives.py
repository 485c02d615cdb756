"""Under NCCL the host runs ahead of its collectives. Here it does so on a CPU."""

import gc
import time
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fronts import Run, accelerator, on_nodes
from marks import mostly_slow
from ranks import identical, rank, snapshot
from torch.multiprocessing.reductions import StorageWeakRef
from toys import adamw, loss_of, network, noise, own_batches

from lightning_demo.optim import DeMo
from lightning_demo.sync.engine import engine_of

if torch.__version__ < "2.9":
    pytest.skip("the transport needs torch 2.9", allow_module_level=True)

from queued_transport import queued_collectives


def run_ahead():
    store = dist.PrefixStore("run ahead", dist.distributed_c10d._get_default_store())
    with queued_collectives():
        if rank() == 0:
            store.wait(["gone on"])
        total = torch.ones(2)
        dist.all_reduce(total)
        doubled, done = 2 * total, torch.cpu.Event()
        done.record()
        if rank() == 1:
            assert not done.query()
            store.set("gone on", "")
        return doubled.tolist()


def test_the_transport_lets_a_rank_go_on_until_it_reads_a_result(ranks):
    assert ranks(2).run(run_ahead) == [[4, 4]] * 2


@dataclass
class Unread(Run):
    """The script reads no loss and no weight while it trains, so nothing of its own holds its host back."""

    steps: int = 6
    keeps_history: bool = False
    is_queued: bool = True
    reduces: bool = False

    def _loss(self, model, batch, step):
        return loss_of(model, batch)

    def _stepped(self, step, save):
        def let_the_others_run_ahead_and_save():
            time.sleep(0.5 if self.saving_ranks else 0)
            save()

        super()._stepped(step, let_the_others_run_ahead_and_save)

    def after_step(self, step):
        if self.reduces:
            dist.all_reduce(torch.ones(1))

    def __call__(self):
        if not self.is_queued:
            return super().__call__()
        with queued_collectives():
            return super().__call__()


@pytest.mark.parametrize(
    ("front", "method", "reduces"),
    mostly_slow([("accelerate", "demo", False), ("trainer", "demo", True), ("fabric", "mtdao", False)], every=2),
)
def test_rank_0_saves_shards_alone_while_the_other_runs_ahead(ranks, tmp_path, front, method, reduces):
    run = Unread(front, method, {"shard": True}, path=tmp_path / "saved", reduces=reduces)
    whole = ranks(2).run(replace(run, save_after=(3,), saving_ranks=(0,)))
    resumed = ranks(2).run(replace(run, resume_after=3, is_queued=False))
    assert identical(*(each["final"] for each in (*whole, *resumed)))


def export_between_two_backward_passes():
    with queued_collectives():
        host = accelerator("mtdao", {"shard": True})
        net = network()
        model, optimizer = host.prepare(net, adamw(net.parameters()))
        expected, exported = snapshot(net.parameters()), None
        for number, batch in enumerate(own_batches(2)):
            host.backward(loss_of(model, batch))
            if (number, rank()) == (0, 0):
                time.sleep(0.5)
                exported = model.state_dict().values()
        optimizer.step()
        host.wait_for_everyone()
    assert rank() or identical(expected, exported)


def test_rank_0_exports_shards_alone_while_gradients_accumulate(ranks):
    ranks(2).run(export_between_two_backward_passes)


@pytest.mark.parametrize(
    ("front", "method", "options"),
    mostly_slow(
        [
            ("trainer", "demo", {"exchange": "two_hops", "overlap": True}),
            ("accelerate", "mtdao", {"exchange": "two_hops", "wire": "compressed", "overlap": True, "gain": 1.5}),
        ],
        every=2,
    ),
)
def test_nodes_train_evaluate_and_save_as_when_collectives_block(ranks, tmp_path, front, method, options):
    run = Unread(front, method, options, norm=True, evaluate_every=5, path=tmp_path / "saved", save_after=(3,))
    results = [*ranks(4).run(on_nodes, run), *ranks(4).run(on_nodes, replace(run, is_queued=False))]
    assert identical(*(each["final"] for each in results))


def drop_an_optimizer_in_mid_exchange():
    waits = []
    with queued_collectives() as stream:
        weight = torch.zeros(16, 16, requires_grad=True)
        optimizer = DeMo([weight], lr=0.1, chunk=8, topk=2, overlap=True, exchange="two_hops")
        weight.grad = noise(16, 16, seed=rank())
        optimizer.step()
        stream.synchronize()  # as the queue holds tensors, which a GPU's does not
        memory = StorageWeakRef(engine_of(optimizer)._space.reducer.left_out()[0].untyped_storage())
        with mock.patch.object(torch.cpu.Event, "wait", lambda _, waiting: waits.append((waiting, memory.expired()))):
            del optimizer
            gc.collect()
    assert waits == [(torch.cpu.current_stream(), False)]
    assert memory.expired()


def test_what_the_side_stream_writes_to_is_freed_only_once_the_callers_stream_waits_for_it(ranks):
    ranks(2).run(drop_an_optimizer_in_mid_exchange)
