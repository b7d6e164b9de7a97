"""Answers a view's request: picks the view, and says what it lacks data for."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from collector.analysis.views.code import code_tree
from collector.analysis.views.figures import OpFigures, joined, op_figures
from collector.analysis.views.flat import write_flat
from collector.analysis.views.graph import graph_tree
from collector.analysis.views.op_types import op_chain
from collector.analysis.views.scope import scope_tree
from collector.analysis.views.tree import Node, Rules
from collector.model.errors import InputError, NotFoundError
from collector.model.profile import Profile
from collector.model.selection import ALL, describe
from collector.model.tfprof.options import MEASURES, Options, options_of
from collector.model.tracing.ops import Op
from collector.proto.v1.views_pb2 import ViewRequest, ViewResponse

_TREES: dict[int, Callable[[Sequence[OpFigures], Rules], Node]] = {
    ViewRequest.VIEW_OP: op_chain,
    ViewRequest.VIEW_SCOPE: scope_tree,
    ViewRequest.VIEW_GRAPH: graph_tree,
    ViewRequest.VIEW_CODE: code_tree,
}


class _Need(NamedTuple):
    """What a view needs of at least one op, and what to say if none has it."""

    is_met_by: Callable[[Op], object]
    note: str


_NEEDS: dict[int, _Need] = {
    ViewRequest.VIEW_SCOPE: _Need(
        lambda op: len(op.segments) > 1,
        "no op has a scope, so the scope view is a flat list. In PyTorch, profile with with_stack=True to get module "
        "paths, or mark regions with record_function; with client.op, put slashes in the name.",
    ),
    ViewRequest.VIEW_GRAPH: _Need(
        lambda op: op.inputs,
        "no op names its inputs, so the graph view is a flat list. Edges come from a TensorFlow GraphDef: put graph.pb "
        "beside the run_meta files, or call AddGraph. Traces of PyTorch and JAX have none; use the scope or code view.",
    ),
    ViewRequest.VIEW_CODE: _Need(
        lambda op: op.stack,
        "no op has a Python stack, so the code view is empty. In PyTorch, profile with with_stack=True; in "
        "TensorFlow, hand in the op log with the graph.",
    ),
}

# For each column that a run may have no figures for, how to get them.
_MEMORY = "PyTorch records it in a trace with profile_memory=True, and TensorFlow in a RunMetadata"
_SOURCES = {
    "accelerator_micros": "it takes a job that runs on a GPU",
    "bytes": _MEMORY,
    "peak_bytes": _MEMORY,
    "residual_bytes": _MEMORY,
    "output_bytes": "only TensorFlow's RunMetadata has it",
    "params": "it takes a TensorFlow GraphDef",
    "float_ops": "in PyTorch, profile with record_shapes=True; in TensorFlow, hand in the op log",
}
_NOTED_EXCESS = 0.03
_NOTED_WITHOUT_STACK_PERCENT = 1


def view(profile: Profile, request: ViewRequest, step: Profile | None = None) -> ViewResponse:
    """`profile` is what the request's selector selects, and `step` what `step_selector` selects, if there is one."""
    if request.view not in _TREES:
        raise InputError(f"view: {request.view} is unknown")
    options = options_of(request)
    grouped = request.view in (ViewRequest.VIEW_OP, ViewRequest.VIEW_CODE)
    rules = Rules(options, grouped=grouped)
    if step is not None:
        _check_step_is_kept(options.step, profile, step)

    ops = op_figures(profile, step)
    build_tree = _TREES[request.view]
    root = build_tree(ops if grouped else joined(ops), rules)

    measured = profile if step is None else step
    response = ViewResponse(coverage=measured.coverage())
    notes = response.coverage.notes
    notes.extend(_view_notes(request.view, ops, rules, root))
    notes.extend(_missing_figure_notes(ops, options))
    notes.extend(_averaging_notes(ops))
    if ALL in measured.workers:
        notes.append("that sum does not tell hosts from accelerators, so all its time counts as CPU time")

    # A timeline of the graph view is made from the events of the ops that are shown.
    with_ids = request.view == ViewRequest.VIEW_GRAPH and options.destination().kind == "timeline"
    write_flat(root, response, grouped=grouped, with_types="op_types" in options.select, with_ids=with_ids)
    return response


def _check_step_is_kept(number: int, profile: Profile, step: Profile) -> None:
    if number not in profile.step_numbers or not any(step.cores()):
        raise NotFoundError(
            f"step {number}: no ops of it are kept; it may not have been profiled, or lie outside the selection, "
            f"which has {describe(profile.step_numbers)}"
        )


def _view_notes(kind: int, ops: Sequence[OpFigures], rules: Rules, root: Node) -> list[str]:
    """Why the view is empty, flat or incomplete, if it is."""
    if not ops:
        return ["no ops are recorded. Only profiled steps have any; see the run's sampling rate and the selectors."]
    need = _NEEDS.get(kind)
    if need and not any(need.is_met_by(one.op) for one in ops):
        return [need.note]
    if not root.children:
        return ["the options leave nothing to show. A regex must match a whole name, and the root is level 1."]
    if kind == ViewRequest.VIEW_CODE:
        whole = sum(one.figures.exec_micros for one in ops if rules.counts(one))
        missing = whole - root.total.exec_micros
        if missing * 100 > whole * _NOTED_WITHOUT_STACK_PERCENT:
            return [f"{missing / whole:.0%} of the time is in ops without a Python stack, which this view leaves out."]
    return []


def _missing_figure_notes(ops: Sequence[OpFigures], options: Options) -> list[str]:
    if not ops:
        return []
    notes = []
    for column, source in _SOURCES.items():
        if column in options.select and not any(getattr(one.figures, MEASURES[column]) for one in ops):
            notes.append(f"no op has a figure for {column}: {source}.")
    return notes


def _averaging_notes(ops: Sequence[OpFigures]) -> list[str]:
    """An op that runs in few steps counts in full in the total, which then overstates a mean step."""
    most_steps = max((one.steps for one in ops), default=0)
    implied_micros = sum(one.figures.exec_micros for one in ops) * most_steps
    spent_micros = sum(one.figures.exec_micros * one.steps for one in ops)
    if not spent_micros or implied_micros <= spent_micros * (1 + _NOTED_EXCESS):
        return []
    return [
        "each op is averaged over the steps in which it ran, as in tfprof. Some ran in fewer than others, so the "
        f"total is {implied_micros / spent_micros - 1:.0%} above a mean step's; --step shows one step."
    ]
