"""The layers of evidence that a worker gathers. Each can be switched off."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from collector.model.errors import InputError


class Layers(NamedTuple):
    vitals: bool = True
    stacks: bool = True
    pulses: bool = True
    ops: bool = True


def layers_without(disabled: Iterable[str] | str | None) -> Layers:
    """Takes names, or one text with commas between them. None stands for `OPCOLLECTOR_DISABLE`."""
    if disabled is None:
        disabled = os.environ.get("OPCOLLECTOR_DISABLE", "")
    if isinstance(disabled, str):
        disabled = disabled.replace(",", " ").split()
    switches = {}
    for name in disabled:
        if name not in Layers._fields:
            raise InputError(f"cannot disable {name!r}; the layers are {', '.join(Layers._fields)}")
        switches[name] = False
    return Layers(**switches)
