"""The noise of real steps, for simulations to resample.

`recorded_steps.npz` is of four ranks that fought over two cores with other programs. To record it anew:

    python tests/analysis/diagnosis/record_ddp.py /tmp/healthy --steps 200
    python -m tests.analysis.diagnosis.noise /tmp/healthy
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from collector.analysis.diagnosis.causes.op_types import OpTypes
from collector.formats.files import read_profile
from collector.model.tracing.ops import Kind

RECORDED_STEPS = Path(__file__).with_name("recorded_steps.npz")
TYPES = 12


class Noise(NamedTuple):
    """Each op type's share of the work; and deviations, as logarithms: those that ranks share, and each rank's own."""

    shares: np.ndarray  # by type
    shared: np.ndarray  # by step and type
    own: np.ndarray  # by rank, step and type

    @classmethod
    def of(cls, micros):
        usual = np.median(micros, axis=(0, 1))
        deviations = np.log(np.maximum(micros, 1) / usual)
        shared = np.median(deviations, axis=0)
        return cls(usual / usual.sum(), shared, deviations - shared)


def crowded():
    return Noise.of(np.load(RECORDED_STEPS)["micros"])


def self_times(*folders):
    """Microseconds by rank, step and compute op type: the heaviest types, then the rest. Folders hold one job."""
    runs = []
    for folder in folders:
        profile = read_profile([folder], note=print)
        types, ranks = OpTypes(profile), {}
        for one in profile.events:
            if one.batch.step:
                by_type = types.by_type(types.by_op(one.batch.op_id, one.batch.column("self_ns")))
                steps = ranks.setdefault(one.worker, {})
                steps[one.batch.step] = steps.get(one.batch.step, 0) + by_type[types.kinds == Kind.COMPUTE]
        runs.append([list(steps.values()) for steps in ranks.values()])
    table = np.concatenate(runs, axis=1)
    table = table[..., np.argsort(-np.median(table, axis=(0, 1)))]
    return np.round(np.add.reduceat(table, np.arange(TYPES), axis=2) / 1000).astype(np.int32)


if __name__ == "__main__":
    np.savez_compressed(RECORDED_STEPS, micros=self_times(Path(sys.argv[1])))
