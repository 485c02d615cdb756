"""The process group under min_workers: torch's collectives, agreement when ranks die, and the weights of samples."""

import itertools
import os
import random
import signal

import pytest
import torch
import torch.distributed as dist
from elastic_jobs import free_ports
from hypothesis import given
from hypothesis import strategies as st
from marks import slow

import lightning_demo
from lightning_demo.distributed import serialization
from lightning_demo.distributed.elastic import sockets
from lightning_demo.distributed.elastic.roster import Loss, Member, Roster
from lightning_demo.membership import data
from lightning_demo.membership.offers import digest


def connect(port, method="demo", **options):
    os.environ.update(MASTER_PORT=str(port), LOCAL_RANK="0")
    lightning_demo.ddp.enable(method, min_workers=1, timeout=60, **options)
    dist.init_process_group("gloo")
    return dist.get_rank()


def run(processes, function, *args, size):
    return processes.run(function, free_ports(size + 1), *args, size=size)


def every_collective(group):
    rank, results = dist.get_rank(), []
    for values in (torch.arange(6.0) + rank, torch.arange(60_000) * (rank + 1), torch.ones(3, 2).bfloat16().T * rank):
        values = values.contiguous()
        for operation in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.MIN):
            results.append(values.clone())
            dist.all_reduce(results[-1], operation, group)
        results.append(values.clone())
        dist.broadcast(results[-1], 1, group)
        parts = [torch.empty_like(values) for _ in range(3)]
        dist.all_gather(parts, values, group, async_op=True).wait()
        flat, share = values.reshape(-1), torch.empty(values.numel() // 3, dtype=values.dtype)
        whole, swapped = flat.new_empty(3 * len(flat)), torch.empty_like(flat)
        dist.all_gather_into_tensor(whole, flat, group)
        dist.all_to_all_single(swapped, flat, group=group)
        dist.scatter(share, list(flat.chunk(3)) if rank == 2 else None, 2, group)
        gathered = [torch.empty_like(values) for _ in range(3)] if rank == 1 else None
        dist.gather(values, gathered, 1, group)
        results += [*parts, whole, swapped, share, *(gathered or ())]
    items, sent = [None] * 3, [f"from {rank}"]
    dist.all_gather_object(items, "x" * rank, group)
    dist.broadcast_object_list(sent, 2, group)
    return [each.tolist() for each in results], items, sent


def against_gloo(port, gloo_port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{gloo_port}", rank=int(os.environ["RANK"]), world_size=3)
    expected, new_group = every_collective(None), dist.new_group
    dist.destroy_process_group()
    rank = connect(port)
    assert every_collective(None) == expected
    assert every_collective(dist.new_group(backend="gloo")) == expected
    share, mean = torch.empty(1), torch.tensor(float(rank))
    dist.reduce_scatter_tensor(share, torch.arange(3.0))
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    assert (share, mean) == (3 * rank, 1)
    with pytest.raises(RuntimeError, match="cannot send to or receive from one rank"):
        dist.send(mean, (rank + 1) % 3)
    dist.destroy_process_group()
    assert dist.new_group is new_group


def test_the_collectives_give_what_gloo_gives(processes):
    ended = run(processes, against_gloo, free_ports(1), size=3)
    assert [each.status for each in ended.values()] == [0] * 3, ended


def dying_between_two_messages(port, seed):
    rank, generator = connect(port), random.Random(seed)
    victims = {each: generator.randrange(20, 300) for each in generator.sample(range(6), 4)}
    original, sent = sockets.Connection.send, itertools.count()

    def send(connection, header, data=b""):
        if header.get("kind") == "round" and next(sent) == victims.get(rank):
            os.kill(os.getpid(), signal.SIGKILL)
        original(connection, header, data)

    sockets.Connection.send = send
    for number in range(30):
        small, large, items, first = torch.tensor(2.0**rank), torch.full((30_000,), 2.0**rank), [None] * 6, [rank]
        dist.all_reduce(large if number % 2 else small)
        dist.all_gather_object(items, "x" * rank)
        dist.broadcast_object_list(first)
        total = large.unique() if number % 2 else small
        print(f"result {total.tolist()} {list(map(len, items))} {first}")
    live = sorted(set(range(6)) - victims.keys())
    assert total == 3 * sum(2**each for each in live)
    assert items == ["x" * (each if each in live else live[0]) for each in range(6)]
    assert first == live[:1]
    dist.destroy_process_group()


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 20))])
def test_the_survivors_agree_on_every_result_wherever_the_others_die(processes, seed):
    ended = run(processes, dying_between_two_messages, seed, size=6).values()
    assert sorted(each.status for each in ended) == [-signal.SIGKILL] * 4 + [0] * 2, ended
    first, second = ([line for line in out.splitlines() if line[:6] == "result"] for status, out in ended if not status)
    assert len(first) == 30
    assert first == second


def mean_of_unequal_batches(port, method, optimizer, weighs):
    rank = connect(port, method, weigh_by_samples=weighs)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    optimizer = getattr(torch.optim, optimizer)(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)
    for _ in range(150):
        (model(torch.ones((2, 6)[rank], 1)) - rank).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    dist.destroy_process_group()
    assert model.module.weight.item() == pytest.approx(0.75 if weighs else 0.5, abs=0.02)


@pytest.mark.parametrize(
    ("method", "optimizer", "weighs"), [("demo", "AdamW", True), ("mtdao", "SGD", True), slow(("demo", "SGD", False))]
)
def test_a_rank_counts_by_its_samples(processes, method, optimizer, weighs):
    ended = run(processes, mean_of_unequal_batches, method, optimizer, weighs, size=2)
    assert [each.status for each in ended.values()] == [0] * 2, ended


@given(st.lists(st.sampled_from(["ours", "theirs", "ended"]), min_size=2, max_size=9), st.integers(1, 3))
def test_at_most_one_side_of_a_split_is_a_quorum(places, worker_size):
    ranks = {side: [] for side in ("ours", "theirs", "ended")}
    for rank in range(len(places) * worker_size):
        ranks[places[rank // worker_size]].append(rank)
    verdicts = []
    for side, knows_of_ends in itertools.product(("ours", "theirs"), (False, True)):
        roster = Roster(0, [Member(rank, "", "", 0) for each in ranks.values() for rank in each], worker_size)
        for rank in ranks["ended"] if knows_of_ends else ():
            roster.note_loss(rank, Loss("", has_ended=True))
        verdicts.append(bool(ranks[side]) and roster.is_quorum(ranks[side]))
    assert not (any(verdicts[:2]) and any(verdicts[2:]))
    assert any(verdicts) or len(ranks["ended"]) == len(places) * worker_size


plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()


@given(st.recursive(plain, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(plain, inner)))
def test_plain_data_arrives_as_it_was_sent(item):
    tensors = [torch.tensor(True), torch.empty(0, 3), torch.arange(6).view(2, 3).T.bfloat16()]
    arrived, *copies = serialization.loads(serialization.dumps([item, *tensors]) + b"padding")
    assert repr(arrived) == repr(item)
    assert repr(copies) == repr(tensors)


def test_sparse_tensors_and_8_bit_moments_arrive_too():
    subclass = pytest.importorskip("torchao.optim.subclass_8bit").OptimState8bit
    values = torch.arange(512.0) % 3
    moment = subclass.zeros(512).copy_(values)
    sparse, arrived = serialization.loads(serialization.dumps([values.to_sparse(), moment]))
    assert sparse.is_sparse
    assert sparse.to_dense().equal(values)
    assert type(arrived) is subclass
    assert arrived.dequantize().equal(moment.dequantize())


@pytest.mark.parametrize("options", [{"batch_size": None}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_batches_are_skipped_once_and_without_being_loaded(options):
    class Rows(list):
        def __getitem__(self, at):
            return 1 / (at - 1)

    loader = torch.utils.data.DataLoader(Rows(range(4)), **options)
    with data.skipping(loader, 2):
        batches = iter(loader)
    assert list(map(float, batches)) == [1, 0.5]
    again = iter(loader)
    assert float(next(again)) == -1
    with pytest.raises(ZeroDivisionError):
        next(again)


def test_nothing_but_plain_data_is_sent_or_read():
    with pytest.raises(TypeError, match="Linear cannot be sent"):
        serialization.dumps([torch.nn.Linear(1, 1)])
    with pytest.raises(ValueError, match="not one of torch's dtypes"):
        serialization.loads(b'["dtype","torch.load"]\n')


def test_a_digest_tells_apart_what_a_sum_would_not():
    values = torch.arange(1 << 19, dtype=torch.float32)
    changed = [
        values.flip(0),
        values.roll(1 << 18),
        values * (-1) ** values,
        values.view(2, -1),
        values.view(torch.int32),
    ]
    assert len({digest(each) for each in (values, values.clone(), *changed)}) == 1 + len(changed)
