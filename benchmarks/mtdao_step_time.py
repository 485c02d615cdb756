"""The time of MT-DAO's local step on GPT-2's shapes, in torch.optim.AdamW steps, measured as in step_time.py."""

from functools import partial

from step_time import run

from lightning_demo.optim import MTDAO

alone = partial(MTDAO, weight_decay=0.01, sync_every=10**6)

VARIANTS = {
    "defaults": alone,
    "clip=1": partial(alone, clip=1.0),
    "two momenta": partial(alone, betas=(0.9, 0.999), omegas=(0.3, 0.6)),
    "preset='paper'": partial(alone, preset="paper"),
    "base='muon'": partial(alone, base="muon"),
}

if __name__ == "__main__":
    run(__doc__, {"cpu": VARIANTS, "cuda": VARIANTS})
