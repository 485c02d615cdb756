"""One node of a job under min_workers: ``survivor.py FRONT METHOD OPTIONS``. It runs in the job's folder.

It trains until the step in the file ``stop_at``. A file ``die_in_<place>_<rank>`` has it kill itself in that place.
"""

import hashlib
import importlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import lightning_demo

FRONT, METHOD, OPTIONS = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
RANK = int(os.environ["RANK"])
OPTIMIZER, WIDTH, DTYPE = OPTIONS.pop("optimizer", "AdamW"), OPTIONS.pop("width", 80), OPTIONS.pop("dtype", "float32")
STEPS, EVERY, DATA = 10**5, 10, OPTIONS.pop("data", "rows")
OPTIMIZERS = importlib.import_module("torchao.optim" if OPTIMIZER == "AdamW8bit" else "torch.optim")
if OPTIMIZER == "AdamW8bit":
    torch.compiler.set_stance("force_eager")  # torchao would compile for a minute
Path(f"pid_{RANK}").write_text(str(os.getpid()))


def say(*words):
    os.write(1, f"\n{' '.join(map(str, words))}\n".encode())


def may_die(place):
    order = Path(f"die_in_{place}_{RANK}")
    if order.exists():
        order.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def is_last(step):
    stop_at = Path("stop_at")
    time.sleep(0 if stop_at.exists() else 0.02)
    return stop_at.exists() and step >= int(stop_at.read_text())


def digest(model):
    whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters())
    return hashlib.sha1(b"".join(each.detach().float().numpy().tobytes() for each in whole)).hexdigest()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        self.to(getattr(torch, DTYPE))

    def forward(self, inputs):
        may_die("step" if self.training else "validation")
        outputs = self.layers(inputs.to(getattr(torch, DTYPE)))[:, :16].float()
        return {"loss": (outputs - inputs.roll(1, 1)).square().mean()}


def optimizer_and_scheduler(model):
    optimizer = getattr(OPTIMIZERS, OPTIMIZER)(model.parameters(), lr=0.003)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def take_step(step, optimizer, scheduler):
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    say("step", step, scheduler.get_last_lr()[0])


def rows(count):
    return torch.randn(count, 16, generator=torch.Generator().manual_seed(count))


def batch_for(step):
    return torch.randn(8, 16, generator=torch.Generator().manual_seed(100 * step + RANK))


class Stream(IterableDataset):
    def __iter__(self):
        return ((batch_for(step), step) for step in range(1, STEPS))


def first_row_of(dataset, epoch, number):
    sampler = DistributedSampler(dataset)
    sampler.set_epoch(epoch)
    return dataset[list(sampler)[8 * number]][0]


class DiesInSave:
    def state_dict(self):
        may_die("save")
        return {}

    def load_state_dict(self, state):
        pass


def with_trainer():
    import lightning as L
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch, number):
            if DATA == "stream":
                assert batch[1] == number + 1
            elif not Path("resume").exists():  # Lightning then starts the epoch's data again
                assert batch[0][0].equal(first_row_of(train.dataset, self.current_epoch, number))
            loss = self.net(batch[0])["loss"]
            self.log("loss", loss, on_epoch=True, on_step=False, sync_dist=True)
            return loss

        def on_train_batch_end(self, outputs, batch, number):
            say("step", self.global_step, self.lr_schedulers().get_last_lr()[0], self.current_epoch, number)
            self.trainer.should_stop = is_last(self.global_step)

        def validation_step(self, batch):
            self.log("val_loss", self.net(batch[0])["loss"], sync_dist=True)
            self.log("progress", float(self.global_step), sync_dist=True)

        def on_save_checkpoint(self, checkpoint):
            if "optimizer_states" in checkpoint:
                may_die("save")

        def on_train_end(self):
            say("weights", digest(self))

        def configure_optimizers(self):
            optimizer, scheduler = optimizer_and_scheduler(self)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    strategy = (lightning_demo.DeMoStrategy if METHOD == "demo" else lightning_demo.MTDAOStrategy)(**OPTIONS)
    size, per_node = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = L.Trainer(
        **{"strategy": strategy, "accelerator": "cpu", "devices": per_node, "num_nodes": size // per_node},
        **{"max_epochs": STEPS, "val_check_interval": EVERY, "gradient_clip_val": 1, "log_every_n_steps": 1},
        logger=CSVLogger("logs", flush_logs_every_n_steps=EVERY),
        callbacks=ModelCheckpoint("saved", monitor="progress", mode="max", save_top_k=2, save_last=True),
        **{"enable_progress_bar": False, "enable_model_summary": False},
    )
    train, held_out = (TensorDataset(rows(8 * size * batches)) for batches in (25, 2))
    workers = {"num_workers": 1, "persistent_workers": True} if DATA == "workers" else {}
    train = DataLoader(Stream(), batch_size=None) if DATA == "stream" else DataLoader(train, 8, **workers)
    trainer.fit(Module(), train, DataLoader(held_out, 8), ckpt_path="last")


def with_accelerate():
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    from accelerate_plugin import DeMoPlugin, MTDAOPlugin

    plugin = (DeMoPlugin if METHOD == "demo" else MTDAOPlugin)(**OPTIONS)
    project = ProjectConfiguration("saved", automatic_checkpoint_naming=True, total_limit=2)
    accelerator = plugin.attach(Accelerator(cpu=True, project_config=project, step_scheduler_with_optimizer=False))
    model = Net()
    model, optimizer, scheduler = accelerator.prepare(model, *optimizer_and_scheduler(model))
    accelerator.register_save_state_pre_hook(lambda *_: may_die("save"))
    if Path("resume").exists():
        accelerator.load_state()
    for step in lightning_demo.rejoinable(range(scheduler.scheduler.last_epoch + 1, STEPS)):
        accelerator.backward(model(batch_for(step))["loss"])
        accelerator.clip_grad_norm_(model.parameters(), 1)
        take_step(step, optimizer, scheduler)
        if step % EVERY == 0:
            with torch.no_grad():
                losses = accelerator.gather_for_metrics(model.eval()(batch_for(0))["loss"].view(1))
            assert len(losses) == len(accelerator.gather_for_metrics([RANK * "x"])) == accelerator.num_processes
            model.train()
            accelerator.save_state()
        if is_last(step):
            break
    accelerator.wait_for_everyone()
    say("weights", digest(model))
    accelerator.end_training()


def with_transformers():
    from accelerate_plugin import DeMoPlugin, MTDAOPlugin

    plugin = (DeMoPlugin if METHOD == "demo" else MTDAOPlugin)(**OPTIONS)
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, lr_scheduler, **_):
            say("step", state.global_step, lr_scheduler.get_last_lr()[0], f"{state.epoch:.3f}")
            control.should_training_stop = is_last(state.global_step)

    class DyingTrainer(Trainer):
        def _save_rng_state(self, folder):
            may_die("save")
            super()._save_rng_state(folder)

    arguments = TrainingArguments(
        **{"output_dir": "saved", "max_steps": STEPS, "learning_rate": 0.003, "use_cpu": True, "report_to": []},
        **{"eval_strategy": "steps", "eval_steps": EVERY, "save_steps": EVERY, "logging_steps": EVERY},
        **{"save_total_limit": 2, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2},
    )
    train, held_out = ([{"inputs": row} for row in rows(8 * arguments.world_size * count)] for count in (25, 2))
    trainer = DyingTrainer(Net(), arguments, train_dataset=train, eval_dataset=held_out, callbacks=[Watch()])
    plugin.attach(trainer.accelerator)
    trainer.train(resume_from_checkpoint=Path("resume").exists())
    say("weights", digest(trainer.model))


def with_fabric():
    from lightning import Fabric

    strategy = (lightning_demo.DeMoStrategy if METHOD == "demo" else lightning_demo.MTDAOStrategy)(**OPTIONS)
    size, per_node = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    fabric = Fabric(accelerator="cpu", strategy=strategy, devices=per_node, num_nodes=size // per_node)
    fabric.launch()
    model = Net()
    optimizer, scheduler = optimizer_and_scheduler(model)
    model, optimizer = fabric.setup(model, optimizer)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "other": DiesInSave()}
    if Path("resume").exists():
        fabric.load("saved/last.ckpt", state)
    for step in lightning_demo.rejoinable(range(scheduler.last_epoch + 1, STEPS), scheduler):
        fabric.backward(model(batch_for(step))["loss"])
        take_step(step, optimizer, scheduler)
        if step % EVERY == 0:
            with torch.no_grad():
                assert fabric.all_reduce(model.eval()(batch_for(0))["loss"]).isfinite()
            assert fabric.broadcast(f"from {step}") == f"from {step}"
            model.train()
            fabric.save("saved/last.ckpt", state)
        if is_last(step):
            break
    fabric.barrier()
    say("weights", digest(model))


def with_ddp():
    lightning_demo.ddp.enable(METHOD, **OPTIONS)
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Net())
    optimizer, scheduler = optimizer_and_scheduler(model)
    steps = DataLoader(range(1, STEPS), batch_size=None) if DATA == "rows" else iter(range(1, STEPS))
    for step in lightning_demo.rejoinable(steps, scheduler):
        loss = model(batch_for(step))["loss"]
        loss.backward()
        take_step(step, optimizer, scheduler)
        if step % EVERY == 0:
            ones = torch.ones(1)
            dist.all_reduce(ones)
            assert ones == dist.get_world_size()
            if lightning_demo.is_leader():
                Path("saved").mkdir(exist_ok=True)
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "saved/last.pt")
            dist.barrier()
        if is_last(step):
            break
    dist.destroy_process_group()
    say("weights", digest(model))


globals()[f"with_{FRONT}"]()
