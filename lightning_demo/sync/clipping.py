"""torch's gradient clipping, made to act as it does under DDP: on the mean of the workers' gradients."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_demo import torch_patches
from lightning_demo.distributed import context
from lightning_demo.distributed.communicator import Communicator
from lightning_demo.distributed.topology import Topology
from lightning_demo.distributed.traffic import Traffic
from lightning_demo.ops import reductions, shards
from lightning_demo.ops.sketch import sketch
from lightning_demo.sync import mean_norm
from lightning_demo.sync.params import Group, Param, ParamSet

_EPSILON = 1e-6  # torch's


class ClipState:
    """What clipping keeps for one engine."""

    def __init__(self, exchanges_next: "weakref.WeakMethod[Callable[[], bool]]") -> None:
        self._exchanges_next = exchanges_next
        self.start_again(None)

    @property
    def exchanges_next(self) -> bool:
        method = self._exchanges_next()
        return method is not None and method()

    def start_again(self, saved_estimates: Sequence[float] | None) -> None:
        self.estimator = mean_norm.Estimator() if saved_estimates is None else mean_norm.Estimator(saved_estimates)
        self.factor: Tensor | None = None  # that the script's clipping has put on this step's gradient


class Clipped(Protocol):
    """What clipping needs of an engine."""

    topology: Topology
    traffic: Traffic
    steps: int

    @property
    def optimizer(self) -> Any: ...
    @property
    def groups(self) -> Sequence[Group]: ...


class _Norms(NamedTuple):
    own: Tensor
    mean: Tensor  # of the finite gradients
    reported: Tensor  # not finite if any worker's gradient is not, as under DDP
    engines: list[Clipped]


class _Measurements:
    """Keeps one job's ranks measuring equally often, although one may skip its clipping or log a norm alone.

    A measurement that all ranks made at this point last time is expected, and a rank that has no use for it takes part
    before its step. Any other happens only if all ranks arrive.
    """

    def __init__(self) -> None:
        self.engines: list[weakref.ref[Clipped]] = []
        self.start_again()

    def start_again(self) -> None:
        self._expected: Counter[int] = Counter()  # by the engine that stepped last
        self._made, self._last = 0, len(self.engines) - 1

    def measure(self, gradient_sketch: Callable[[int], Tensor], norm: Tensor) -> mean_norm.Measurement | None:
        engine = self._exchanging()
        if engine is None:
            return None
        if self._made >= self._expected[self._last]:
            ours = context.current()
            if ours is not None and not ours.barrier.propose_patiently("gradient clipping"):
                return None
            self._expected[self._last] = self._made + 1
        self._made += 1
        return mean_norm.measure(gradient_sketch(_width(engine)), norm, True, engine.topology, engine.traffic)

    def before_step(self, stepping: Clipped) -> None:
        while (engine := self._exchanging()) is not None and self._made < self._expected[self._last]:
            nothing = torch.zeros(_width(engine), dtype=torch.float32, device=ParamSet(engine.groups).device)
            if mean_norm.measure(nothing, nothing[0], False, engine.topology, engine.traffic).is_wanted:
                self._made += 1
            else:
                self._expected[self._last] = self._made
        self._made, self._last = 0, self.engines.index(weakref.ref(stepping))

    def _exchanging(self) -> Clipped | None:
        engine = self.engines[self._last]()
        if engine is None or engine.optimizer is None:
            return None
        return engine if _states[engine].exchanges_next else None


_jobs: "weakref.WeakKeyDictionary[Communicator, _Measurements]" = weakref.WeakKeyDictionary()
_engines: "weakref.WeakValueDictionary[int, Clipped]" = weakref.WeakValueDictionary()  # the newest come last
_states: "weakref.WeakKeyDictionary[Clipped, ClipState]" = weakref.WeakKeyDictionary()
_patches = ExitStack()


def follow(engine: Clipped, state: ClipState) -> None:
    """Clip this engine's gradients as the workers' mean, for as long as it lives. Call it on every rank."""
    if not _engines:
        _patches.close()
        _patches.enter_context(torch_patches.replacing_clipping(_clip_by_norm_, _clip_by_value_, _total_norm))
    _engines.pop(id(engine), None)
    _engines[id(engine)], _states[engine] = engine, state
    weakref.finalize(engine, _remove_patches_if_unused)
    job = _jobs.setdefault(engine.topology.replicate, _Measurements())
    job.engines = [*(each for each in job.engines if each() is not engine), weakref.ref(engine)]
    job.start_again()


def before_step(engine: Clipped) -> None:
    job = _jobs.get(engine.topology.replicate)
    if job is not None and weakref.ref(engine) in job.engines:
        job.before_step(engine)


def _remove_patches_if_unused() -> None:
    if not list(_engines.values()):
        _patches.close()


def _clip_by_norm_(
    original: Callable[..., Tensor],
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    parameters = _listed(parameters)
    gradients = _gradients_of(parameters)
    norms = _norms(gradients, float(norm_type))
    if norms is None:
        return original(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    reported = _reported(norms, gradients, error_if_nonfinite)
    factor = (float(max_norm) / (norms.mean + _EPSILON)).clamp(max=1)
    for device, dtype in {(gradient.device, gradient.dtype) for gradient in gradients}:
        held = [shards.local(each) for each in gradients if (each.device, each.dtype) == (device, dtype)]
        # A GPU rounds the factor to the gradients' dtype anyway, and takes them together only if it has been rounded.
        torch_patches.foreach.mul_(held, factor.to(device, factor.dtype if device.type == "cpu" else dtype))
    for state in (_states[engine] for engine in norms.engines):
        state.factor = factor if state.factor is None else state.factor * factor
    return reported


def _clip_by_value_(
    original: Callable[..., None], parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """The limit is widened by as much as this worker's gradient is larger than the mean."""
    parameters = _listed(parameters)
    gradients = _gradients_of(parameters)
    norms = _norms(gradients, 2.0)
    if norms is None:
        original(parameters, clip_value, foreach)
        return
    limit = float(clip_value) * (norms.own / norms.mean).nan_to_num(1).clamp(1, norms.engines[0].topology.workers)
    for gradient in map(shards.local, gradients):
        gradient.clamp_(-limit.to(gradient), limit.to(gradient))


def _total_norm(
    original: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    tensors = _listed(tensors)
    norms = _norms(tensors, float(norm_type))
    if norms is None:
        return original(tensors, norm_type, error_if_nonfinite, foreach)
    return _reported(norms, tensors, error_if_nonfinite)


def _norms(tensors: Sequence[Tensor], order: float) -> _Norms | None:
    """``None`` unless some of the tensors are gradients that a method averages."""
    others = {id(tensor): tensor for tensor in tensors}
    params: list[Param] = []
    engines = []
    for engine in _training():
        found = [each for each in ParamSet(engine.groups).all if others.pop(id(each.tensor.grad), None) is not None]
        params += found
        engines += [engine] * bool(found)
    if not params:
        return None
    first, device = engines[0], params[0].tensor.device
    found_gradients = {param: param.dense_gradient() for param in params}
    gradients = {param: each for param, each in found_gradients.items() if each is not None}
    # The ranks that hold a model's shards each count their own, and the first of them counts the rest.
    holders = _shard_holders(params, first.topology)
    counted = [gradient for param, gradient in gradients.items() if param.is_sharded or holders.rank == 0]
    own = _norm_of_norms(holders.all_gather(_norm(counted, order, device)), order)

    def gradient_sketch(width: int) -> Tensor:
        return holders.sum_(sketch(counted, width, first.steps * holders.size + holders.rank, device))

    measurement = _jobs[first.topology.replicate].measure(gradient_sketch, own)
    _states[first].estimator.observe(own, measurement)
    mean = _states[first].estimator.estimate(own, first.topology.workers) if measurement is None else measurement.norm
    if others:  # a rank's own parameters, or those whose gradients are averaged already
        rest = _norm([shards.local(each).to_dense() for each in others.values()], order, device)
        own, mean = (_norm_of_norms(torch.stack([each, rest]), order) for each in (own, mean))
    return _Norms(own, mean, mean if measurement is None else mean.where(measurement.is_finite, torch.nan), engines)


def _training() -> Iterator[Clipped]:
    """Newest first, as a new optimizer takes its parameters over from an old one."""
    for engine in reversed(list(_engines.values())):
        watchdog = engine.topology.world.watchdog
        if engine.optimizer is not None and (watchdog is None or watchdog.is_armed):
            yield engine


def _shard_holders(params: Sequence[Param], topology: Topology) -> Communicator:
    sharded: Any = next((param.tensor for param in params if param.is_sharded), None)
    if sharded is None:
        return Communicator.alone()
    return topology.intra_node if topology.intra_node.size > 1 else Communicator(sharded.device_mesh.get_group())


def _norm(tensors: Sequence[Tensor], order: float, device: torch.device) -> Tensor:
    tensors = [tensor for tensor in tensors if tensor.numel()]
    if order == 2 or not tensors:
        return reductions.norm(tensors, device)
    return _norm_of_norms(torch.stack([each.to(device) for each in torch_patches.foreach.norm(tensors, order)]), order)


def _norm_of_norms(norms: Tensor, order: float) -> Tensor:
    return torch.linalg.vector_norm(norms.float(), order)


def _reported(norms: _Norms, gradients: Sequence[Tensor], error_if_nonfinite: bool) -> Tensor:
    if error_if_nonfinite and not norms.reported.isfinite():
        raise RuntimeError(
            "The norm of the workers' mean gradient is non-finite, so it cannot be clipped. Set"
            " error_if_nonfinite=False to leave such gradients out and go on."
        )
    return shards.replicated_like(norms.reported, gradients)


def _width(engine: Clipped) -> int:
    return mean_norm.sketch_width(sum(param.tensor.numel() for param in ParamSet(engine.groups).all))


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [param.grad for param in parameters if param.grad is not None]
