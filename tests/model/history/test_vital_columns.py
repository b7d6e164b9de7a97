import numpy as np

from collector.model.history.vital_columns import VitalColumn
from collector.model.watching.vitals import Summary


def test_a_sum_past_64_bits_keeps_its_mean():
    column = VitalColumn.of(Summary.SUM, [2**52] * 5000 + [3, 5]).reduce(np.array([0, 5000]))
    assert column.per_step().tolist() == [2**52, 4]
