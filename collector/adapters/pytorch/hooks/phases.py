"""The phases that are one function each: input, backward, checkpoint and compile."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import torch

from collector.adapters.pytorch import private
from collector.adapters.pytorch.hooks import modules, waits, watch
from collector.adapters.pytorch.hooks.wrapping import Finish, shielded, wrap

_SAVERS = (
    "torch.distributed.checkpoint:save",
    "torch.distributed.checkpoint:async_save",
    "safetensors.torch:save_file",
)

before_compiling: list[Callable[[], None]] = []


def install() -> None:
    wrap(private.LOADER_NEXT, _loading, part="input")
    wrap("torch.utils.data:DataLoader.__iter__", _loading)  # it starts the loader's processes
    wrap(private.RUN_BACKWARD, _backward, part="backward")
    wrap(private.COMPILE_STARTS, _compile_starts, part="compile")
    wrap(private.COMPILE_ENDS, _compile_ends, part="compile")
    for name in _SAVERS:
        wrap(name, watch.timing("checkpoint"))

    # One function under two names stays one, since pickle and `torch.compile` compare them.
    wrap("torch.serialization:save", _saving)
    torch.save = torch.serialization.save


def _loading(*_args: Any) -> Finish | None:
    watching = watch.current
    if watching is None:
        return modules.hide_calls()  # or a transform would pass for the process's model
    if not watching.is_on_steps_thread():
        return None
    watching.steps.work_begins()
    return watching.enter("input")


def _backward(outputs: Sequence[Any], *_args: Any, **_kwargs: Any) -> Finish | None:
    watching = watch.current
    if watching is None:
        return None
    modules.evaluation.end()
    leave = watching.enter("backward")
    if leave is None:
        return None
    handle = shielded(waits.time_ddp_wait)(outputs)
    return leave if handle is None else shielded(_ddp_backward_ended, watching, handle)


def _ddp_backward_ended(watching: watch.Watch, handle: Any, error: BaseException | None) -> None:
    handle.remove()
    if error is not None:
        watching.leave("wait")
    watching.leave("backward")


def _saving(obj: Any = None, f: Any = None, *_args: Any, **_kwargs: Any) -> Finish | None:
    """Pickling a tensor calls `torch.save` too, with a buffer."""
    if watch.current is None or isinstance(f, io.BytesIO):
        return None
    return watch.current.enter("checkpoint")


def _compile_starts(_handler: Any, *arguments: Any) -> None:
    for callback in before_compiling:
        callback()
    watching = watch.current
    if watching is not None and watching.enter("compile") and private.is_recompiling(arguments):
        watching.meter.count("recompiles", 1)


def _compile_ends(*_args: Any) -> None:
    if watch.current is not None:
        watch.current.leave("compile")
