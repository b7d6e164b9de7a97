"""The time for which the steps are held up by other workers.

The hooks lie beneath `torch.distributed`'s functions, which `torch.compile` knows by identity and scripts import by
name. All of those end in `Work.wait`, or on a GPU in a call of the process group that makes the stream wait.
"""

import functools
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from collector.adapters.pytorch import private
from collector.adapters.pytorch.hooks import groups, modules, watch
from collector.adapters.pytorch.hooks.wrapping import Finish, keep_uncompiled, shielded, wrap

_COLLECTIVES = ("allreduce", "allgather", "all_gather", "alltoall", "all_to_all", "reduce", "broadcast", "barrier")
_ROOTED = ("gather", "scatter")

_watch_hook = watch.timing("wait")


def install() -> None:
    if not torch.distributed.is_available() or not private.can_measure("wait"):
        return
    wrap("torch.distributed:Work.wait", _work_awaited, part="wait")
    wrap(private.BROADCAST_BUFFERS, _waiting, part="wait")
    wrap(private.FUTURE_WAIT, _future_awaited)
    for name in ("torch.distributed:ProcessGroup.monitored_barrier", *private.TENSOR_WAITS):
        wrap(name, _waiting)
    for direction in ("send", "recv"):
        _note_peers(direction)


@functools.cache
def install_for_gpus() -> None:
    """On a GPU it is the stream that waits. Device events around these calls tell for how long."""
    if not torch.distributed.is_available():
        return
    for method in dir(torch.distributed.ProcessGroup):
        if method.lstrip("_").startswith(_COLLECTIVES + _ROOTED):
            wrap(f"torch.distributed:ProcessGroup.{method}", _waiting)
    wrap("torch.cuda:Stream.wait_event", _stream_waits)


def _waiting(*_args: Any, **_kwargs: Any) -> Finish | None:
    return _enter_wait("")


def _enter_wait(direction: str) -> Finish | None:
    leave = _watch_hook()
    call_log = modules.state.call_log
    if leave is None or call_log is None:
        return leave
    return shielded(_finish_both, call_log.enter_wait(direction), leave)


def _finish_both(first: Finish | None, second: Finish | None, error: BaseException | None) -> None:
    for finish in (first, second):
        if finish is not None:
            finish(error)


def _future_awaited(_future: Any) -> Finish | None:
    return _waiting() if torch.distributed.is_initialized() else None


def _stream_waits(*_args: Any, **_kwargs: Any) -> Finish | None:
    """FSDP runs its collectives on streams of their own. Other code may wait for a stream for any reason."""
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith(("collector.", "torch.cuda.")):
        frame = frame.f_back
    return _waiting() if frame.f_globals.get("__name__", "").startswith("torch.distributed.") else None


# Sends and receives, which gloo's flight recorder does not record.

_transfers: weakref.WeakKeyDictionary[Any, groups.Transfer] = weakref.WeakKeyDictionary()


def _note_peers(direction: str) -> None:
    original = getattr(torch.distributed.ProcessGroup, direction)

    def transfer(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        work = original(self, *args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            note(self, work, args)
        return work

    def note_transfer(group: Any, work: Any, args: Sequence[Any]) -> None:
        if watch.current is not None and work is not None and len(args) > 1:
            _transfers[work] = groups.Transfer(weakref.ref(group), direction, args[1])
            groups.note_transfer(group, watch.current.steps_ended)

    note = shielded(note_transfer)
    transfer.__code__ = transfer.__code__.replace(co_name=direction)  # for pybind11; see `around`
    keep_uncompiled(transfer)
    setattr(torch.distributed.ProcessGroup, direction, functools.wraps(original)(transfer))


def _work_awaited(work: Any, *_args: Any, **_kwargs: Any) -> Finish | None:
    transfer = _transfers.get(work) if _transfers else None
    leave = _enter_wait(transfer.direction if transfer else "")
    if leave is None or transfer is None:
        return leave
    groups.awaited.append(transfer)
    return shielded(_finish_both, lambda _error: groups.awaited.clear(), leave)


# DDP waits in C++, in a callback that it queues for the end of the backward pass once its last bucket is ready.


def time_ddp_wait(outputs: Sequence[Any]) -> Any:
    """Brackets DDP's callback with two of ours. Returns the handle of a hook, to be removed after the pass."""
    if not groups.has_ddp() or not outputs or "wait" in private.lost or private.autograd_is_compiled():
        return None
    root = outputs[0].grad_fn if isinstance(outputs[0], torch.Tensor) else outputs[0].node
    return None if root is None else root.register_prehook(_BACKWARD_BEGINS)


def _backward_begins(_gradients: Any) -> None:
    private.at_end_of_backward(_LAST_NODE_DONE)  # before DDP has queued its own


def _last_node_done() -> None:
    leave = _waiting()
    if leave is not None:
        private.at_end_of_backward(functools.partial(leave, None))


_BACKWARD_BEGINS = shielded(_backward_begins)
_LAST_NODE_DONE = shielded(_last_node_done)
