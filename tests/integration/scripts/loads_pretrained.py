"""Loads the folder "model" as a script would, and checks that the sharded model computes what the saved one does."""

import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

accelerator, tokens = Accelerator(), torch.arange(8).unsqueeze(0)
model, saved = AutoModelForCausalLM.from_pretrained("model"), load_file("model/model.safetensors")
weight = model.transformer.wte.weight
is_there = not weight.is_meta and torch.equal(weight, saved["transformer.wte.weight"])
print(f"\nrank {accelerator.process_index} has the weights: {is_there}\n", end="", flush=True)

expected = AutoModelForCausalLM.from_config(model.config).eval()
expected.load_state_dict(saved, strict=False)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
loss = model(tokens, labels=tokens).loss
torch.testing.assert_close(loss, expected(tokens, labels=tokens).loss)
accelerator.backward(loss)
optimizer.step()
assert model(tokens, labels=tokens).loss < loss
accelerator.end_training()
