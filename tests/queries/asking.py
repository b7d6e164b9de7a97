"""Asks questions of profiles in memory, through the runner."""

from collector.proto.v1.diagnosis_pb2 import DiffRequest
from collector.queries.diff import DIFF
from collector.queries.runner import InMemory, run_query


def ask(query, profile, **fields):
    return run_query(InMemory({"": profile}), query, query.request(**fields))


def diff(before, after, request):
    named = DiffRequest(before={"run": "before"}, after={"run": "after"})
    named.MergeFrom(request)
    return run_query(InMemory({"before": before, "after": after}), DIFF, named)
