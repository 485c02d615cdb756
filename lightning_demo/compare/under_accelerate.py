"""A trial under Accelerate and the transformers ``Trainer``. The plugin itself chooses the trial's method."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from lightning_demo.compare import nodes
from lightning_demo.compare.recording import recorder
from lightning_demo.wrapping import wrap


def extend_state(module: ModuleType) -> None:
    def build(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        nodes.restart_under_torchrun()
        original(*args, **kwargs)

    wrap(module.PartialState, "__init__", build)


def extend_accelerator(module: ModuleType) -> None:
    def log(original: Callable[..., Any], accelerator: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        recorder().after_logging(values)
        return original(accelerator, values, *args, **kwargs)

    wrap(module.Accelerator, "log", log)


def extend_trainer(module: Any) -> None:
    accumulating: list[Any] = []  # several Trainers may share their arguments

    class FinalEvaluation(module.TrainerCallback):
        def __init__(self, can_evaluate: bool) -> None:
            self._can_evaluate = can_evaluate

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_evaluate |= self._can_evaluate and recorder().is_at_last_step

        def on_evaluate(self, *_: Any, metrics: dict[str, float], **__: Any) -> None:
            recorder().after_validation(metrics, {})

    def make_accelerator(original: Callable[..., None], trainer: Any) -> None:
        recorder().accumulation = nodes.current_trial().accumulation
        if not any(trainer.args is each for each in accumulating):
            accumulating.append(trainer.args)
            trainer.args.gradient_accumulation_steps *= recorder().accumulation
        original(trainer)

    def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        trainer.remove_callback(FinalEvaluation)
        trainer.add_callback(FinalEvaluation(trainer.eval_dataset is not None))
        return original(trainer, *args, **kwargs)

    wrap(module.Trainer, "create_accelerator_and_postprocess", make_accelerator)
    wrap(module.Trainer, "train", train)
