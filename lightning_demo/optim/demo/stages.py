"""The work of a step on either side of the exchange, in plain torch."""

from collections.abc import Callable, Sequence
from functools import cache

from torch import Tensor

from lightning_demo.compression.transforms import Basis, exact_matmul
from lightning_demo.optim import gradients
from lightning_demo.optim.demo.compress import Compressor, Recipe
from lightning_demo.optim.demo.layout import Bucket, Layout
from lightning_demo.optim.demo.rules import Rule
from lightning_demo.optim.demo.state import Buffers
from lightning_demo.optim.demo.update import Updater


class Stages:
    """Built for one layout. ``recipes`` and ``rates`` follow its slots, and tensors are on its device.

    These read ``proceed`` and ``rates`` on the host. The fused kernels have the same methods, and never do.
    """

    def __init__(self, layout: Layout, rule: Rule) -> None:
        self.layout, self.rule = layout, rule

    def all_finite(self, recipes: Sequence[Recipe | None]) -> Tensor:
        """A boolean: whether the sum of the gradients' squares is finite in fp32."""
        return gradients.norm([recipe.gradient for recipe in recipes if recipe], self.layout.device).isfinite()

    def compress(
        self, body: Tensor, buffers: Buffers, recipes: Sequence[Recipe | None], proceed: Tensor, step: int
    ) -> None:
        """Add the gradients to the state, and move its largest coefficients into a zeroed packet body.

        A slot without a recipe rests: its state is not touched, and its bytes stay zero. Unless the boolean
        ``proceed`` is true, all slots rest.
        """
        if proceed:
            with exact_matmul(self.layout.device):
                Compressor(self.layout, self.rule, buffers, self._bases(step)).fill(body, recipes)

    def update(self, bodies: Tensor, rates: Tensor, step: int) -> None:
        """``X <- (1 - decay) X - step size * phi(sum of the packets)``, from each worker's body, a row each.

        ``rates`` is fp32, with a row of (step size, decay) for each slot. With two zeros, a slot is not touched.
        """
        with exact_matmul(self.layout.device):
            Updater(self.layout, self.rule, rates.tolist(), self._bases(step)).apply(bodies)

    def _bases(self, step: int) -> Callable[[Bucket], Basis]:
        @cache
        def basis(bucket: Bucket) -> Basis:
            return Basis.of(self.rule.options.transform, bucket.height, bucket.width, step, self.layout.device)

        return basis
