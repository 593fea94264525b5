"""One back end on one feed: the verdict, and the cause of a mismatch."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from unpool.errors import UnpoolError, brief
from unpool.io.feeds import Feed
from unpool.parity import graphs
from unpool.parity.backends import Backend, EngineBackend
from unpool.parity.comparison import relative_movement
from unpool.parity.divergence import first_divergence
from unpool.parity.inputs import label_of
from unpool.parity.judging import Judge, Judgement
from unpool.parity.onnx_reference import OnnxReference
from unpool.parity.reference import Detail, RefusedError, Trace
from unpool.parity.result import Check, Output

# A user is told if noise moves an output by more than this share of its variation.
_LOOSE = 0.25


def check_backend(backend: Backend, judge: Judge, plain: Trace, notes: list[str]) -> Check:
    """Compare the back end with the reference, whose run without any change is `plain`."""
    check = Check(backend.name, label_of(judge.feed), str(judge.criterion.rounding))
    try:
        actual = backend.run(judge.feed)
    except UnpoolError as error:
        check.failure = f"the model fails where the reference runs: {brief(error)}"
        return check
    if len(actual) != len(plain.outputs):
        check.failure = f"the model has {len(actual)} outputs, the reference {len(plain.outputs)}"
        return check
    judgement = judge.compare(plain, actual)
    if not judgement.agrees:
        judgement = _judge_with_noise(backend, judge, actual)
    differences, settled, check.flips = judgement.differences, {}, judgement.flips
    if check.flips:
        pairs = zip(judgement.trace.outputs, plain.outputs, strict=True)
        own = [replace(output, array=unchanged.array) for output, unchanged in pairs]
        settled = differences
        differences = judge.compare(replace(plain, outputs=own), actual).differences
    for name, difference in differences.items():
        expected = judgement.expected[name]
        exact = judge.criterion.is_exact(expected) and not expected.mean_moved
        check.outputs.append(Output(name, exact, difference, settled.get(name)))
        if judgement.agrees and relative_movement(expected) > _LOOSE:
            notes.append(
                f"output '{name}' is so sensitive to {check.precision} rounding that on "
                f"{backend.name} only a gross fault would show; also check accuracy on real data"
            )
    return check


def _judge_with_noise(backend: Backend, judge: Judge, actual: Feed) -> Judgement:
    for seen in backend.observations(judge.feed, actual, judge.criterion.rounding):
        judgement = judge.judge(actual, seen)
        if judgement.agrees or _identical(seen.outputs, actual):
            return judgement
        # Showing the pools changed the run. The mismatch stands if that run is wrong as well.
        if not judge.judge(seen.outputs, seen).agrees:
            return judgement
    return judge.judge(actual, detail=Detail.OUTPUTS)


def _identical(a: Feed, b: Feed) -> bool:
    return all(np.asarray(a[name]).tobytes() == array.tobytes() for name, array in b.items())


def explain(backend: Backend, judge: Judge, check: Check) -> None:
    """Add the cause of its mismatch to `check`."""
    reference = judge.reference
    if isinstance(reference, OnnxReference) and (repair := reference.repair):
        with suppress(RefusedError):
            plain = repair.reference.run(judge.feed)
            judge = judge.against(repair.reference)
            if check_backend(backend, judge, plain, []):
                check.original_at_fault = True
                check.diagnosis = (
                    f"the original is at fault: {repair.description}. "
                    "With that repaired, as `convert` does it, the two agree"
                )
                return
    if not check.failure:
        _find_node(backend, judge, check)


def _find_node(backend: Backend, judge: Judge, check: Check) -> None:
    if isinstance(backend, EngineBackend):
        check.diagnosis = (
            "an engine hides its inner values: verify its .onnx file to find a node, and give "
            "the precision if the engine computes in a lower one than its inputs have"
        )
        return
    try:
        seen, values = backend.observe_all(judge.feed, judge.criterion.rounding)
        judgement = judge.judge(seen.outputs, seen, Detail.ALL_VALUES)
    except (UnpoolError, RefusedError) as error:
        check.diagnosis = f"the search for the cause failed: {brief(error)}"
        return
    wrong = {name for name, difference in judgement.differences.items() if not difference.agrees}
    graph, expected = backend.model.graph, judgement.trace.values
    if not wrong:
        check.diagnosis = "node by node the file agrees; the session's optimisations differ"
    elif found := first_divergence(graph, values, expected, wrong, judge.criterion):
        node, how = found
        check.node = node.name or graphs.name_of(node.outputs[0])
        check.diagnosis = f"first node that diverges: '{check.node}' ({node.op_type}): {how}"
