"""Answers a view's request: picks the view, and says what it lacks data for."""

from collections.abc import Callable, Sequence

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
from collector.proto.v1.views_pb2 import ViewRequest, ViewResponse

_TREES: dict[int, Callable[[Sequence[OpFigures], Rules], Node]] = {
    ViewRequest.VIEW_OP: op_chain,
    ViewRequest.VIEW_SCOPE: scope_tree,
    ViewRequest.VIEW_GRAPH: graph_tree,
    ViewRequest.VIEW_CODE: code_tree,
}

# What each view needs of at least one op, and what to say if none has it.
_NEEDS: dict[int, tuple[Callable[[OpFigures], object], str]] = {
    ViewRequest.VIEW_SCOPE: (
        lambda one: len(one.op.segments) > 1,
        "no op has a scope, so the scope view is a flat list. In PyTorch, profile with with_stack=True to get module "
        "paths, or mark regions with record_function; with client.op, put slashes in the name.",
    ),
    ViewRequest.VIEW_GRAPH: (
        lambda one: one.op.inputs,
        "no op names its inputs, so the graph view is a flat list. Edges come from a TensorFlow GraphDef: put graph.pb "
        "beside the run_meta files, or call AddGraph. Traces of PyTorch and JAX have none; use the scope or code view.",
    ),
    ViewRequest.VIEW_CODE: (
        lambda one: one.op.stack,
        "no op has a Python stack, so the code view is empty. In PyTorch, profile with with_stack=True; in "
        "TensorFlow, hand in the op log with the graph.",
    ),
}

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


def view(profile: Profile, request: ViewRequest, step: Profile | None = None) -> ViewResponse:
    """`profile` is what the request's selector selects, and `step` what `step_selector` selects, if there is one."""
    if request.view not in _TREES:
        raise InputError(f"view: {request.view} is unknown")
    options = options_of(request)
    grouped = request.view in (ViewRequest.VIEW_OP, ViewRequest.VIEW_CODE)
    rules = Rules(options, grouped=grouped)
    if step is not None and not (options.step in profile.step_numbers and any(step.cores())):
        raise NotFoundError(
            f"step {options.step}: no ops of it are kept; it may not have been profiled, or lie outside the selection, "
            f"which has {describe(profile.step_numbers)}"
        )

    ops = op_figures(profile, step)
    root = _TREES[request.view](ops if grouped else joined(ops), rules)

    response = ViewResponse(coverage=(step or profile).coverage())
    response.coverage.notes.extend(_notes(request.view, ops, rules, root) + _figure_notes(ops, options))
    if ALL in (step or profile).workers:
        response.coverage.notes.append(
            "that sum does not tell hosts from accelerators, so all its time counts as CPU time"
        )
    with_ids = request.view == ViewRequest.VIEW_GRAPH and options.destination()[0] == "timeline"
    write_flat(root, response, grouped=grouped, with_types="op_types" in options.select, with_ids=with_ids)
    return response


def _notes(kind: int, ops: Sequence[OpFigures], rules: Rules, root: Node) -> list[str]:
    if not ops:
        return ["no ops are recorded. Only profiled steps have any; see the run's sampling rate and the selectors."]
    if kind in _NEEDS and not any(map(_NEEDS[kind][0], ops)):
        return [_NEEDS[kind][1]]
    if not root.children:
        return ["the options leave nothing to show. A regex must match a whole name, and the root is level 1."]
    if kind == ViewRequest.VIEW_CODE:
        whole = sum(one.figures.exec_micros for one in ops if rules.counts(one))
        if (missing := whole - root.total.exec_micros) * 100 > whole:
            return [f"{missing / whole:.0%} of the time is in ops without a Python stack, which this view leaves out."]
    return []


def _figure_notes(ops: Sequence[OpFigures], options: Options) -> list[str]:
    notes = [
        f"no op has a figure for {column}: {source}."
        for column, source in _SOURCES.items()
        if ops and column in options.select and not any(getattr(one.figures, MEASURES[column]) for one in ops)
    ]
    # Compared as sums over the steps of the op that ran in the most.
    shown = sum(one.figures.exec_micros for one in ops) * max((one.steps for one in ops), default=0)
    spent = sum(one.figures.exec_micros * one.steps for one in ops)
    if spent and shown > spent * (1 + _NOTED_EXCESS):
        notes.append(
            "each op is averaged over the steps in which it ran, as in tfprof. Some ran in fewer than others, so the "
            f"total is {shown / spent - 1:.0%} above a mean step's; --step shows one step."
        )
    return notes
