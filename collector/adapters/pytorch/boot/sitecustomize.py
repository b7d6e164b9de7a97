"""Runs at the start of each Python under `opcollector exec`, which puts this folder first on PYTHONPATH.

That includes launchers, DataLoader workers and Pythons of other environments. So this file needs only the standard
library, and loads nothing more until the process makes an optimizer.
"""

from __future__ import annotations

import atexit
import functools
import importlib.util
import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any


class _OptimizerFinder:
    """Lets torch's optimizer module load as usual, and then wraps its constructor."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "torch.optim.optimizer":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is not None:
            spec.loader = _OptimizerLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _OptimizerLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        construct = module.Optimizer.__init__

        @functools.wraps(construct)
        def construct_and_attach(*args: Any, **kwargs: Any) -> None:
            construct(*args, **kwargs)
            if module.Optimizer.__init__ is construct_and_attach:
                module.Optimizer.__init__ = construct
            _attach()

        module.Optimizer.__init__ = construct_and_attach


def _warn_of_no_worker() -> None:
    """At the exit of the command's own process. A launcher is known by the CPU time of its children."""
    times, frameworks = os.times(), {"torch", "jax", "tensorflow"} & sys.modules.keys()
    launched = times.children_user + times.children_system > 0.5
    own = os.environ.get("OPCOLLECTOR_EXEC_PID") == str(os.getpid())
    if own and frameworks and not launched and "collector.client.worker" not in sys.modules:
        print(
            "opcollector: nothing was profiled, since the script made no PyTorch optimizer; mark its steps with "
            "TorchAdapter.step(), JaxAdapter or KerasCallback",
            file=sys.stderr,
        )


def _attach() -> None:
    atexit.unregister(_warn_of_no_worker)
    try:
        # The script may have a `collector` of its own, which is not ours to import.
        spec = importlib.util.find_spec("collector")
        if spec is None or spec.origin is None:
            raise ImportError(f"opcollector is not installed for {sys.executable}")
        if not os.path.exists(os.path.join(os.path.dirname(spec.origin), "adapters", "pytorch", "boot")):
            raise ImportError(f"{spec.origin} hides opcollector's package of the same name")
        from collector.adapters.pytorch.adapter import attach_unless_attached

        attach_unless_attached()
    except Exception as error:  # the script must run, whatever is wrong with us
        print(f"opcollector: this process is not profiled: {error}", file=sys.stderr)


def _run_hidden_sitecustomize() -> None:
    """Python runs only the first `sitecustomize` on its path. Leave the path, and run the one that was first."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


sys.meta_path.insert(0, _OptimizerFinder())
atexit.register(_warn_of_no_worker)
_run_hidden_sitecustomize()
