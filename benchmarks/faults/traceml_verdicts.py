"""Asks TraceML's own step-time diagnosis about parts of a run: `python traceml_verdicts.py DATABASE`.

Standard input has a JSON list of [first step, last step], counted from 0. A list of issues is printed for each.
"""

import json
import sqlite3
import sys
from contextlib import closing

from traceml_ai.step_time.model import StepTimeLoadRequest
from traceml_ai.step_time.pipeline import StepTimePipeline
from traceml_ai.step_time.sqlite import SQLiteStepTimeRepository


def issues_of(pipeline, first, last):
    diagnosis = pipeline.run(StepTimeLoadRequest(start_step=first + 1, end_step=last + 1)).diagnosis
    if diagnosis.primary.steps_used != last + 1 - first:
        sys.exit(f"TraceML has only {diagnosis.primary.steps_used} of the steps {first} to {last}")

    issues = [
        {"kind": issue.kind, "severity": issue.severity, "ranks": issue.ranks, "share": issue.score}
        for issue in diagnosis.issues
    ]
    note = diagnosis.primary.note or ""
    if "worsening" in note or "rising" in note:
        issues.append({"kind": "WORSENING_TREND", "severity": "warn", "ranks": [], "share": None})
    return issues


if __name__ == "__main__":
    with closing(sqlite3.connect(sys.argv[1])) as connection:
        summaries = StepTimePipeline(SQLiteStepTimeRepository(connection), profile="summary")
        json.dump([issues_of(summaries, first, last) for first, last in json.load(sys.stdin)], sys.stdout)
