"""Templates, and how figures and users' text appear in them."""

import time
from collections.abc import Mapping
from typing import Any

import jinja2

from collector.model import units
from collector.model.profile import LIVE_NS
from collector.model.text import shorten
from collector.present import figures
from collector.proto.v1.query_pb2 import Coverage


def render(template: str, context: Mapping[str, Any]) -> str:
    return _TEMPLATES.get_template(f"{template}.html").render(context)


def _duration(ns: float) -> str:
    return units.duration(ns).replace("us", "µs")


def _change(ns: float) -> str:
    return figures.signed_duration(ns).replace("us", "µs")


def _shorten(text: str, width: int = 110) -> str:
    return shorten(text, width)


def _sentence(note: str) -> str:
    capitalized = note[:1].upper() + note[1:]
    return capitalized.removesuffix(".") + "."


def _steps(coverage: Coverage) -> str:
    first, last, steps = coverage.first_step, coverage.last_step, coverage.steps
    if steps < 2:
        return f"step {first}" if steps else "no numbered step"
    has_no_gaps = steps == last - first + 1
    text = f"steps {first} to {last}" if has_no_gaps else f"{steps:,} steps from {first} to {last}"
    return f"{text} ({coverage.profiled_steps:,} profiled)" if 0 < coverage.profiled_steps < steps else text


def _is_live(time_ns: int) -> bool:
    return time.time_ns() - time_ns < LIVE_NS


def _visible(value: object) -> object:
    """Escaping keeps text from being markup; this keeps control characters from hiding or reordering it."""
    return units.safe(value) if type(value) is str else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("collector.server.web"),
    autoescape=True,
    finalize=_visible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(
    duration=_duration,
    change=_change,
    count=units.count,
    number=figures.number,
    percent=figures.percent,
    percent_change=units.percent_change,
    shorten=_shorten,
    sentence=_sentence,
    steps=_steps,
    ago=figures.ago,
)
_TEMPLATES.tests["live"] = _is_live
