"""Finding the first node that diverges.

A module has no node names to go by, and conversion changes a file's, so values pair up by content.
A value without a match may be only one step of a decomposed operator. It is cleared if a later
value that was computed from it has a match.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from unpool.graph.dataflow import values_read
from unpool.io.feeds import is_float
from unpool.parity import graphs
from unpool.parity.comparison import Criterion, Expected

_SAMPLE = 256


def _matches(criterion: Criterion, expected: Expected, actual: np.ndarray) -> bool:
    """Whether an inner value of the model is this one of the reference, in whatever shape."""
    if (step := actual.size // _SAMPLE | 1) > 16:  # most candidates fail on a few elements
        moved = expected.moved[::step] if isinstance(expected.moved, np.ndarray) else 0.0
        few = replace(expected, array=expected.array.flat[::step], moved=moved)
        if criterion.compare_elements(few, actual.flat[::step]).wrong > _SAMPLE // 8:
            return False
    # The runs with noise stop early on a mismatch, which leaves a few elements underestimated.
    difference = criterion.compare_elements(expected, actual)
    return not difference.fault and difference.wrong <= (
        0 if expected.exact else actual.size // 1000
    )


def _add_with_sources(values: list[ir.Value], reached: set[ir.Value]) -> set[ir.Value]:
    while values:
        if (value := values.pop()) not in reached:
            reached.add(value)
            if (node := value.producer()) is not None:
                values += values_read(node)
    return reached


def first_divergence(
    graph: ir.Graph,
    actual: Mapping[str, np.ndarray],
    expected: list[Expected],
    wrong: set[str],
    criterion: Criterion,
) -> tuple[ir.Node, str] | None:
    """Return the node, and a sentence on how it differs. `wrong` names the outputs that differ."""
    alike: dict[tuple[int, bool], list[Expected]] = defaultdict(list)
    for each in expected:
        alike[each.array.size, is_float(each.array)].append(each)
    arrays = {v: actual[v.name] for v in graphs.data_results(graph) if v.name and v.name in actual}
    matched: set[ir.Value] = set()
    cleared: set[ir.Value] = set()
    for value, array in reversed(arrays.items()):
        if value in cleared or value.name in wrong:
            continue
        if any(_matches(criterion, each, array) for each in alike[array.size, is_float(array)]):
            matched.add(value)
            if array.size and (array != array.flat[0]).any():  # a constant array proves nothing
                _add_with_sources([value], cleared)
    blamed = _add_with_sources([v for v in graph.outputs if v.name in wrong], set())
    blamed -= cleared | matched
    suspects = [value for value in arrays if value in blamed]
    if not suspects or (node := suspects[0].producer()) is None:
        return None
    name, array = suspects[0].name, arrays[suspects[0]]
    near = [criterion.compare_elements(each, array) for each in alike[array.size, is_float(array)]]
    if not near:
        return node, f"the reference has nothing like '{name}', of shape {list(array.shape)}"
    nearest = min(near, key=lambda difference: (difference.wrong, difference.largest))
    if not nearest.wrong:
        return node, f"'{name}' differs from the nearest value of the reference: {nearest.fault}"
    return node, (
        f"'{name}' differs from the nearest value of the reference at {nearest.wrong:,} "
        f"of {nearest.compared:,} places, by up to {nearest.largest:.2g}"
    )
