"""Finding the first node that diverges.

A module has no node names to go by, and conversion changes a file's, so values pair up by content.
A value without a match may be a mere step of some decomposition. It is cleared if a later value
that was computed from it has a match.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from unpool.parity import graphs
from unpool.parity.comparison import Expected, compare_values, is_float, resembles


def _add_with_sources(values: Iterable[ir.Value], reached: set[ir.Value]) -> set[ir.Value]:
    pending = list(values)
    while pending:
        if (value := pending.pop()) not in reached:
            reached.add(value)
            if (node := value.producer()) is not None:
                pending += graphs.data_read(node)
    return reached


def first_divergence(
    graph: ir.Graph, actual: Mapping[str, np.ndarray], expected: list[Expected], wrong: set[str]
) -> tuple[ir.Node, str] | None:
    """The node, and how it differs. `wrong` names the outputs that do not agree."""
    by_size = defaultdict(list)
    for rival in expected:
        by_size[rival.array.size].append(rival)
    arrays = {
        v: actual[graphs.name_of(v)] for v in graphs.dependent_values(graph) if v.name in actual
    }
    matched: set[ir.Value] = set()
    cleared: set[ir.Value] = set()
    for value, array in reversed(arrays.items()):
        if value in cleared or value.name in wrong:
            continue
        if any(resembles(candidate, array) for candidate in by_size[array.size]):
            matched.add(value)
            if array.size and (array != array.flat[0]).any():  # a blank proves nothing
                _add_with_sources([value], cleared)
    blamed = _add_with_sources((v for v in graph.outputs if v.name in wrong), set())
    blamed -= cleared | matched
    suspects = [value for value in arrays if value in blamed]
    if not suspects or (node := suspects[0].producer()) is None:
        return None
    value = suspects[0]
    array = arrays[value]
    near = [
        compare_values(rival, array)
        for rival in by_size[array.size]
        if is_float(rival.array) == is_float(array)
    ]
    if not near:
        return node, f"the reference has nothing like '{value.name}', of shape {list(array.shape)}"
    nearest = min(near, key=lambda difference: (difference.wrong, difference.largest))
    return node, (
        f"'{value.name}' differs from the nearest value of the reference at {nearest.wrong:,} "
        f"of {nearest.compared:,} places, by up to {nearest.largest:.2g}"
    )
