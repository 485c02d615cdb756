"""Makes ``strategy="demo"``, ``demo_config:`` and ``LIGHTNING_DEMO`` work in scripts that import nothing of ours.

No framework has an entry point for this, so a ``.pth`` file runs :func:`install` when Python starts.
That is every Python program in the environment: import only what the interpreter has already loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import CodeType, ModuleType
    from typing import Any

# As in lightning_demo.options.job, which most programs need not load.
_LAUNCH_VARIABLE, _SWITCH_VARIABLE = "LIGHTNING_DEMO_LAUNCH", "LIGHTNING_DEMO"
_TRIAL_VARIABLE = "LIGHTNING_DEMO_TRIAL"  # as in lightning_demo.options.trial
_LAUNCHER = "accelerate.commands.launch"
_METHODS = {"demo": "DeMo", "mtdao": "MT-DAO"}
# The endings that "ddp" takes.
_VARIANTS: "dict[str, dict[str, Any]]" = {
    "": {},
    "_spawn": {"start_method": "spawn"},
    "_fork": {"start_method": "fork"},
    "_notebook": {"start_method": "fork"},
    "_find_unused_parameters_true": {"find_unused_parameters": True},
}


def _register_strategies(module: "ModuleType") -> None:
    def build(**keywords: "Any") -> object:
        from lightning_demo.strategies import classes

        return classes.build(module.__name__, **keywords)

    registry = module.STRATEGY_REGISTRY if "fabric" in module.__name__ else module.StrategyRegistry
    for method, title in _METHODS.items():
        for ending, keywords in _VARIANTS.items():
            if method + ending not in registry:
                registry.register(method + ending, build, description=f"{title} strategy", method=method, **keywords)
    if os.environ.get(_SWITCH_VARIABLE) and _TRIAL_VARIABLE not in os.environ:
        _replace_ddp(registry, build)


def _replace_ddp(registry: "Any", build: "Callable[..., object]") -> None:
    """Under ``LIGHTNING_DEMO``, Lightning's names for DDP mean the method, and so does "auto" on several devices."""
    from lightning_demo.options import switch

    if switch.requested():
        options, job_options = switch.read_options()
        for name in [each for each in registry if each.startswith("ddp")]:
            keywords = {**vars(options), **vars(job_options), **registry[name]["init_params"], "method": options.method}
            registry.register(name, build, description=f"{options.title} strategy", override=True, **keywords)


def _extend_ray(module: "ModuleType") -> None:
    from lightning_demo.strategies.ray_train import extend_prepare_trainer

    extend_prepare_trainer(module)


def _follow_switch(module: "ModuleType") -> None:
    if os.environ.get(_SWITCH_VARIABLE):
        from lightning_demo import ddp

        if hasattr(ddp, "follow_switch"):  # or it is that module which is importing torch, for a call to enable()
            ddp.follow_switch()
    elif module.__name__ == "torch._dynamo":
        import atexit

        atexit.register(_report_late_switch)


def _report_late_switch() -> None:
    value = os.environ.get(_SWITCH_VARIABLE, "").strip()
    if value.lower() not in ("", "ddp") and "lightning_demo.job.request" not in sys.modules:
        print(
            f"lightning-demo: {_SWITCH_VARIABLE}={value} had no effect on this process, as it was set after torch had"
            " been imported. Set it before Python starts, or call lightning_demo.ddp.enable().",
            file=sys.stderr,
        )


def _extend_launcher(module: "ModuleType") -> None:
    from accelerate_plugin.launcher import extend_launcher

    extend_launcher(module)


def _start_worker(module: "ModuleType") -> None:
    _follow_switch(module)
    if _LAUNCH_VARIABLE in os.environ or os.environ.get(_SWITCH_VARIABLE):
        from accelerate_plugin.worker import start_worker

        start_worker()


def _extend_trainer(module: "ModuleType") -> None:
    # Only a process that uses the plugin has imported this.
    if "accelerate_plugin.plugin" in sys.modules:
        from accelerate_plugin.hf_trainer import extend_trainer
        from accelerate_plugin.trainer_saves import extend_saves

        extend_trainer(module)
        extend_saves(module)


def _extend_models(module: "ModuleType") -> None:
    if "accelerate_plugin.worker" in sys.modules:
        from accelerate_plugin.worker import extend_models

        extend_models(module)


_ACTIONS: "dict[str, Callable[[ModuleType], None]]" = {
    "torch": _follow_switch,
    "torch._dynamo": _follow_switch,  # the first optimizer imports it, and the script may have set the variable by then
    "ray.train.lightning": _extend_ray,
    "lightning.pytorch.strategies": _register_strategies,
    "lightning.fabric.strategies": _register_strategies,
    "pytorch_lightning.strategies": _register_strategies,
    "lightning_fabric.strategies": _register_strategies,
    _LAUNCHER: _extend_launcher,
    "accelerate": _start_worker,
    "transformers.trainer": _extend_trainer,
    "transformers.modeling_utils": _extend_models,
}


def _act(name: str, module: "ModuleType") -> None:
    try:
        _ACTIONS[name](module)
    except Exception as error:
        is_requested = _ACTIONS[name] in (_follow_switch, _start_worker, _extend_trainer, _extend_models)
        if is_requested or _TRIAL_VARIABLE in os.environ:
            raise  # this program asked for DeMo, and must not go on without it
        # Not warnings.warn, which `-W error` would turn into a failure of somebody else's import.
        print(f"lightning-demo could not extend {name}: {error!r}", file=sys.stderr)


class _ActingLoader:
    """Stands in for a module's loader until the module has run."""

    def __init__(self, loader: "Any", name: str) -> None:
        self._loader = loader
        self._name = name

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _act(self._name, module)

    def get_code(self, name: str) -> "CodeType":
        # `python -m` runs this code instead of importing the module, which would bypass exec_module.
        if name == _LAUNCHER:
            return compile(f"from {name} import main; main()", f"<{name}>", "exec")
        return self._loader.get_code(name)


class _Finder:
    def __init__(self) -> None:
        self._searching: set[str] = set()  # another hook of this kind may ask us back

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _ACTIONS or name in self._searching:
            return None
        self._searching.add(name)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _ActingLoader(spec.loader, name)  # type: ignore[assignment]
        return spec


def install() -> None:
    """Watch for the frameworks' imports, and register with a Lightning that is already imported."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Finder())
    # The script may change its directory before it imports Accelerate, or before it starts a child.
    path = os.environ.get(_SWITCH_VARIABLE, "").strip()
    if path.lower() not in (*_METHODS, "mt-dao", "mt_dao", "ddp") and os.path.isfile(path):
        os.environ[_SWITCH_VARIABLE] = os.path.abspath(path)
    for name, action in _ACTIONS.items():
        if action in (_register_strategies, _extend_ray) and name in sys.modules:
            _act(name, sys.modules[name])
    if _TRIAL_VARIABLE in os.environ:
        _start_trial()


def _both(first: "Callable[[ModuleType], None]", second: "Callable[[ModuleType], None]") -> "Any":
    def act(module: "ModuleType") -> None:
        first(module)
        second(module)

    return act


def _start_trial() -> None:
    try:
        from lightning_demo.compare.hooks import TrialHooks
        from lightning_demo.options.trial import Trial

        trial = Trial.current()
        if trial is not None:
            for name, action in TrialHooks(trial).install().items():
                _ACTIONS[name] = _both(_ACTIONS[name], action) if name in _ACTIONS else action
    except Exception as error:  # the script must not go on with its files unprotected
        print(f"lightning-demo compare could not prepare this process: {error!r}", file=sys.stderr, flush=True)
        os._exit(1)
