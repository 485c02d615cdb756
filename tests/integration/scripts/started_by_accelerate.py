"""A script that imports nothing of ours, unless told to use the plugin in code."""

import sys

import torch
from accelerate import Accelerator, PartialState, notebook_launcher


def train(in_code=False):
    if in_code:
        from accelerate_plugin import DeMoPlugin

        accelerator = DeMoPlugin(topk=16).attach(Accelerator(cpu=True))
    else:
        PartialState()  # as scripts do for logging or for main_process_first
        accelerator = Accelerator()
    torch.manual_seed(accelerator.process_index)
    model = torch.nn.Linear(30, 30)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for _ in range(4):
        accelerator.backward(model(torch.randn(2, 30)).square().mean())
        optimizer.step()
    total = accelerator.unwrap_model(model).weight.detach().double().sum().item()
    print(f"\nrank {accelerator.process_index} weights {total!r}\n", end="", flush=True)
    print(f"\noptimizer {type(optimizer.optimizer).__name__}, arguments {sys.argv[1:]}\n", end="", flush=True)
    assert not any(name.partition(".")[0] in ("lightning", "pytorch_lightning") for name in sys.modules)


if __name__ == "__main__":
    if "--in-code" in sys.argv:
        sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder).__module__ != "_lightning_demo_hook"]
    if "--notebook" in sys.argv:
        notebook_launcher(train, args=(True,), num_processes=2, use_port=sys.argv[-1])
    else:
        train(in_code="--in-code" in sys.argv)
