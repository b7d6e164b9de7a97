"""Installs all hooks. Until an adapter is made, they load nothing but the standard library and torch."""

import os
import sys
import threading

import torch

from collector.adapters.pytorch.hooks import graphs, groups, modules, optimizers, phases, trainers, waits, watch
from collector.adapters.pytorch.hooks.wrapping import shielded

TRAINER_VARIABLE = "OPCOLLECTOR_EXEC_TRAINER"
"""Is set in the environment of a process that trains, and so in that of the processes that it starts."""

_installed = False
_attaching = threading.Lock()


def install() -> None:
    """Hooks stay for good, since code that was compiled with them would be compiled again without."""
    if not _installed:
        _install_parts()
        shielded(optimizers.hook_existing)()
        shielded(groups.note_existing)()


def install_for_exec() -> None:
    """Call right after `import torch`. The process becomes a worker when it makes an optimizer or calls a model."""
    _install_parts()
    watch.attach = attach


def _install_parts() -> None:
    global _installed
    _installed = True
    for part in (modules, optimizers, phases, waits, groups, graphs, trainers):
        shielded(part.install)()


def attach(trains: bool) -> None:
    # A model that a trainer's child calls, as a loader or a scorer may, must not make it a worker of the same name.
    is_helper = TRAINER_VARIABLE in os.environ or torch.utils.data.get_worker_info() is not None
    if is_helper and not trains:
        return
    with _attaching:
        if watch.attach is None:
            return
        watch.attach = None
    try:
        from collector.adapters.pytorch.exec_adapter import ExecAdapter

        ExecAdapter(trains=trains)
    except Exception as error:  # the script must run, whatever is wrong with us
        print(f"opcollector: this process is not profiled: {error}", file=sys.stderr)
