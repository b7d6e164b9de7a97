"""Asks Otava, at its default settings, where a series of step times has risen.

Standard input has JSON: `steps`, their `times_ns`, and `last_steps`. For each of the last steps, the output lists the
steps at which Otava sees a rise when it knows the series up to there.
"""

import json
import sys

from otava.series import Metric, Series

LOWER_IS_BETTER = -1


def slowdowns(steps, times_ns):
    series = Series("job", None, steps, {"step": Metric(LOWER_IS_BETTER)}, {"step": times_ns}, {})
    return [change.time for change in series.analyze().change_points["step"] if change.forward_change_percent() > 0]


if __name__ == "__main__":
    question = json.load(sys.stdin)
    steps, times_ns = question["steps"], question["times_ns"]
    lengths = [steps.index(last) + 1 for last in question["last_steps"]]
    json.dump([slowdowns(steps[:length], times_ns[:length]) for length in lengths], sys.stdout)
