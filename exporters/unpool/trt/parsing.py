"""Running TensorRT's ONNX parser, and explaining what it refuses."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from unpool.errors import UnpoolError, printable
from unpool.graph.nodes import is_ours
from unpool.io import model_files
from unpool.io.atomic import scratch_folder
from unpool.passes.report import Report
from unpool.trt import messages

_UNKNOWN_OPERATOR = "TensorRT has no such operator"
# The parser's descriptions quote its own source: `condition && "reason"`, or a bare `false`.
_QUOTED_REASON = re.compile(r'&& "(.*)"', re.DOTALL)
_LOGGED_REASON = re.compile(r"Error Code \d+: (.*)")


class Parsed(NamedTuple):
    """The parser owns the network's weights, so keep both until the build is done."""

    accepted: bool
    network: Any
    parser: Any


def parse(trt: Any, builder: Any, model: ir.Model) -> Parsed:
    """Parse a prepared model into a strongly typed network of `builder`."""
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, messages.logger(trt))
    messages.forget()
    with scratch_folder() as folder:
        model_files.save(model, path := Path(folder, "model.onnx"))
        return Parsed(parser.parse_from_file(str(path)), network, parser)


def refusal(label: str, model: ir.Model, parsed: Parsed, report: Report) -> UnpoolError:
    """Return the error that lists every refused node, grouped by operator and reason.

    `report` is that of the conversion that was tried; it says why a stock node was not replaced.
    """
    parser = parsed.parser
    plugin_error = messages.plugin_error()
    left = {entry.node_name: entry.reason for entry in report.left}
    ours = {node.op_type for node in model.graph.all_nodes() if is_ours(node)}
    errors = dict.fromkeys(map(_describe, map(parser.get_error, range(parser.num_errors))))
    # The parser takes any unknown operator for a missing plugin, and lists none in subgraphs.
    unknown = {op for op, _, reason in errors if "Plugin not found" in reason} - ours
    refused = []
    for node in model.graph.all_nodes():
        is_unsupported = node.domain == "" and not parser.supports_operator(node.op_type)
        if is_unsupported or node.op_type in unknown:
            refused.append((node.op_type, node.name or "", _UNKNOWN_OPERATOR))
    unknown = {op for op, _, _ in refused}
    for op, name, reason in errors:
        if op not in unknown:
            refused.append((op, name, (plugin_error if op in ours else None) or reason))
    if not refused:
        return messages.failure(f"TensorRT refuses {label}")

    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for op, name, reason in refused:
        if name in left:
            reason += f"; unpool could not replace it: {left[name]}"
        groups[op, reason].append(repr(name) if name else "(unnamed)")
    lines = [f"TensorRT refuses {label}:"]
    for (op, reason), names in groups.items():
        count = f"{len(names)} {op} node{'s' * (len(names) > 1)}"
        lines.append(f"  {count} ({', '.join(names)}): {reason}" if op else f"  {reason}")
    return UnpoolError("\n".join(map(printable, lines)))


def _describe(error: Any) -> tuple[str, str, str]:
    """The operator, node name and reason of a parser error. The first two may be empty."""
    text = error.desc()
    match = _QUOTED_REASON.search(text) or _LOGGED_REASON.search(text)
    reason = messages.without_source_place(match[1] if match else text).strip('". \n')
    if reason == "false":
        reason = "TensorRT does not support it"
    return error.node_operator(), error.node_name(), reason
