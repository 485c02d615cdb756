"""What a step of DeMo asks of a GPU and of the host that feeds it, for a model of 304 tensors."""

import torch
from fake_gpu import fake_gpu, set_gradients, transformer_parameters

from lightning_demo.job.takeover import take_over
from lightning_demo.options import DeMoOptions


def test_an_ordinary_step_of_adamw():
    with fake_gpu() as gpu:
        params = transformer_parameters(blocks=25)
        optimizer = torch.optim.AdamW(params)
        take_over(optimizer, DeMoOptions(), gpu.topology)
        for _ in range(5):  # the first four also make the state, and share the second moments
            set_gradients(params)
            with gpu.counting() as counts:
                optimizer.step()
    assert counts.operations.total() <= 200, counts.operations
    assert counts.collectives.total() == 1, counts.collectives
    assert not counts.waits
