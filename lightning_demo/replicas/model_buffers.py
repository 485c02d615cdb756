"""The buffers of a job's models: kept finite and close while the ranks train, and equal when they are looked at."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_demo.distributed.topology import Topology
from lightning_demo.ops import reductions
from lightning_demo.ops.shards import local
from lightning_demo.replicas import replicas
from lightning_demo.replicas.buffer_stream import BufferStream
from lightning_demo.replicas.buffers import SharedBuffers
from lightning_demo.replicas.finite_buffers import FiniteBuffers
from lightning_demo.sync.params import tensors_of
from lightning_demo.torch_patches import persistent_buffers


class ModelBuffers:
    """``models`` is the job's own list. ``trained`` gives the parameters that do not count as buffers, or None for all.

    The others do, as a moving average follows its rank's own weights.
    """

    def __init__(
        self, topology: Topology, models: Sequence[Module], trained: Callable[[], Container[Tensor] | None]
    ) -> None:
        self._topology, self._models, self._trained = topology, models, trained
        self.sharing: list[Module] = []  # a buffer's name begins with its module's number here
        self._finite, self._is_told_of_losses = FiniteBuffers(), False
        self._shared = SharedBuffers()
        self.restart_stream()

    @property
    def are_any(self) -> bool:
        return next(self._named(), None) is not None

    @property
    def set_aside(self) -> dict[str, Tensor]:
        """This rank's own, while the models hold rank 0's."""
        return dict(self._shared.own)

    def share(self, module: Module) -> None:
        """A model, or a moving average of one."""
        self.sharing.append(module)

    def restart_stream(self) -> None:
        self.stream = BufferStream(self._topology, self._saved, self._by_name)

    def note_current_values(self) -> None:
        """A repair goes back to these."""
        self._finite.follow(self._models)

    def repair_by_loss(self, loss: Tensor) -> None:
        self._is_told_of_losses = True
        self._finite.repair(local(loss))

    def repair_by_gradients(self, optimizer: Optimizer) -> None:
        """For a script that calls ``loss.backward()`` itself."""
        if self._finite.has_buffers and not self._is_told_of_losses:
            params = tensors_of(optimizer.param_groups)
            gradients = [local(param.grad).to_dense() for param in params if param.grad is not None]
            self._finite.repair(reductions.norm(gradients, params[0].device))

    def swap_in_rank_0s(self) -> None:
        """Collective."""
        if self.sharing and self._topology.world.size > 1:
            self._shared.swap_in_rank_0s(dict(self._named()), self._topology.world)

    def restore_local(self) -> None:
        if self._shared.own:
            self._shared.restore_local(dict(self._named()))

    def replace_set_aside(self, own: Mapping[str, Tensor] | None) -> None:
        self._shared = SharedBuffers(own)

    def _saved(self) -> dict[str, Tensor]:
        """Those that are in a state dict. The others are caches and constants."""
        models = [(number, model) for number, model in enumerate(self.sharing) if model in self._models]
        named = ((number, replicas.shared(model, persistent_buffers(model))) for number, model in models)
        return {f"{number}.{name}": each for number, its in named for name, each in its}

    def _by_name(self, name: str) -> Tensor | None:
        number, _, rest = name.partition(".")
        with suppress(AttributeError, IndexError):
            return self.sharing[int(number)].get_buffer(rest)
        return None

    def _named(self) -> Iterator[tuple[str, Tensor]]:
        trained = self._trained()
        for number, model in enumerate(self.sharing):
            named: list[tuple[str, Tensor]] = list(model.named_buffers())
            if trained is not None:
                named += [(name, param) for name, param in model.named_parameters() if param not in trained]
            yield from ((f"{number}.{name}", tensor) for name, tensor in replicas.shared(model, named))
