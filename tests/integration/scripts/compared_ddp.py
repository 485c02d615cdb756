"""Plain DDP under a loss scaler, which overflows on one rank in the last step. Rank r learns the target 2r - 1."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(40, 40))
torch.nn.init.constant_(model.module.bias, 2)
optimizer, scaler = torch.optim.AdamW(model.parameters(), 0.2), torch.amp.GradScaler("cpu")
for step in range(1, 1000):
    outputs = model(torch.randn(8, 40) / 100)
    if step == 60 and dist.get_rank() == 1:
        outputs.register_hook(lambda gradient: gradient * torch.inf)
    scaler.scale((outputs - (2 * dist.get_rank() - 1)).square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
