"""Finds an operator's formula."""

from collector.formats.kineto.costs import elements, matrices
from collector.formats.kineto.costs.cost import Cost, Formula
from collector.formats.kineto.tensors import Inputs

_MAX_COST = 2**58  # of listed elements too, which are still to be multiplied by their size


def cost_of(name: str, inputs: Inputs) -> Cost | None:
    """An operator's cost, or None if it has no formula or the trace lacks an argument that the formula needs."""
    formula = _formula_of(name)
    if formula is None:
        return None
    try:
        cost = formula(inputs)
    except (ValueError, TypeError, IndexError, ZeroDivisionError, RecursionError):
        return None
    is_possible = all(0 <= figure < _MAX_COST for figure in cost)
    return cost if is_possible and any(cost) else None


def is_matrix_op(name: str) -> bool:
    return name in matrices.FORMULAS


def does_the_work(name: str) -> bool:
    """Whether an operator that runs inside one with a cost may be the backend that does its arithmetic."""
    return is_matrix_op(name) or "conv" in name or "attention" in name


def _formula_of(name: str) -> Formula | None:
    for prefix, formula in elements.FORMULAS_BY_PREFIX.items():
        if name.startswith(prefix):
            return formula
    return matrices.FORMULAS.get(name) or elements.FORMULAS.get(name)
