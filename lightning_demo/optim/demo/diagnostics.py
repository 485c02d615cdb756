"""How much of the momentum a packet carries."""

from torch import Tensor

from lightning_demo.optim.demo.plan import Plan
from lightning_demo.optim.demo.state import Buffers

EVERY_STEPS = 10  # it reads all of the momentum, and waits for the device


def sent_share(plan: Plan, packet: Tensor, buffers: Buffers) -> float:
    """The packet's share of the squared norm that this rank's momentum had before it was taken out.

    What was sent is a projection S of the momentum M, and R = M - alpha S is left, so
    |M|^2 = |R|^2 + alpha (2 - alpha) |S|^2. That spares the kernels a second output.
    """
    sent = left = 0.0
    for layout, start in ((plan.share, plan.format.size), (plan.own, plan.own_at)):
        for bucket, _, data in layout.sections(packet[start:]):
            positions, values = bucket.codec.decode(data)
            tiles = values.new_zeros(len(data), bucket.codec.size).scatter_add_(1, positions, values)
            sent += float(tiles.norm()) ** 2
        left += sum(float(buffers.of(bucket, "momentum").norm()) ** 2 for bucket in layout.buckets)
    return sent / (left + plan.rule.alpha * (2 - plan.rule.alpha) * sent) if sent else 0.0
