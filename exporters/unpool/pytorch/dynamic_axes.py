"""Keeps a file from claiming more about its dynamic axes than PyTorch's trace supports.

torch.export records what it assumed about sizes, but an ONNX file has no place for assumptions.
"""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import onnx_ir as ir
import torch

from unpool.errors import UnpoolError
from unpool.passes.report import family_of
from unpool.pytorch import private, sizes
from unpool.pytorch.calls import Call, Declined, Refused
from unpool.pytorch.mappings import MAPPINGS, call_for

# The arguments of pools and resizes that PyTorch may fix at their value for the example.
_WINDOW_ARGUMENTS = ("kernel_size", "kernel_shape")
_OTHER_ARGUMENTS = ("stride", "strides", "output_size", "scale_factors", "pads")


def _symbolic_axes(graph: ir.Graph) -> Iterator[tuple[Any, int, torch.SymInt]]:
    """Yield the input, the axis and the traced size of each dynamic axis of the graph's inputs."""
    for value in graph.inputs:
        traced = private.traced_node(value)
        example = traced.meta.get("val") if traced else None
        if isinstance(example, torch.Tensor) and value.shape is not None:
            for axis, size in enumerate(example.shape):
                if isinstance(size, torch.SymInt) and not isinstance(value.shape[axis], int):
                    yield value, axis, size


def _set_axis(value: Any, axis: int, size: int | str | None) -> None:
    value.shape = ir.Shape([size if i == axis else old for i, old in enumerate(value.shape)])


def declare_fixed_axes(graph: ir.Graph) -> None:
    """Make each input axis static that `Dim.AUTO` let PyTorch fix, so other sizes are refused."""
    for value, axis, size in _symbolic_axes(graph):
        if (only := private.only_value(size)) is not None:
            _set_axis(value, axis, only)
            warnings.warn(
                f"PyTorch fixed axis {axis} of '{value.name}' at {only}, so the file takes no "
                "other size there",
                stacklevel=1,
            )


def refuse_fixed_arguments(graph: ir.Graph, name: str, arguments: Mapping[str, Any]) -> None:
    """Raise UnpoolError if an argument of a pool or resize was a dynamic value before tracing."""
    assumed = {n for *_, size in _symbolic_axes(graph) for n in private.assumed_constants(size)}
    for argument in _WINDOW_ARGUMENTS + _OTHER_ARGUMENTS:
        values = arguments.get(argument)
        # Many other things make PyTorch assume that something equals 0 or 1.
        common = () if argument in _WINDOW_ARGUMENTS else (0, 1)
        for n in values if isinstance(values, list | tuple) else ():
            is_candidate = isinstance(n, int | float) and n not in common
            if is_candidate and any(math.isclose(n, each, rel_tol=1e-6) for each in assumed):
                raise UnpoolError(
                    f"the {argument} of {name} depends on a dynamic size, but PyTorch has fixed it "
                    f"at {n:g}, its value for the example. Give unpool.export the module itself, "
                    "and compute sizes without int() and float()"
                )


def refuse_left_adaptive_pool(call: Call, families: frozenset[str]) -> None:
    """Raise `Refused` for a dynamic adaptive pool that would be left to PyTorch's exporter."""
    family = family_of(call.op)
    is_adaptive = call.op.startswith("Adaptive")
    if is_adaptive and family not in families and not sizes.are_static(call.input_size()):
        raise Refused(
            "PyTorch's own export of an adaptive pool is right only at the example's size; "
            f"add {family} to `ops`"
        )


def check_program(program: torch.export.ExportedProgram, families: frozenset[str]) -> None:
    """Apply `refuse_left_adaptive_pool` to each call of a program that is already traced."""
    for node in program.graph.nodes:
        if callable(node.target) and node.target in MAPPINGS:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: n.meta["val"])
            with suppress(Declined):
                if call := call_for(node.target, args, kwargs):
                    refuse_left_adaptive_pool(call, families)


def separate_names(model: ir.Model) -> None:
    """Give their own names to input axes that share a name although they differ in the example.

    Runtimes take two axes with the same name to have the same size.
    """
    examples: dict[str, list[int | None]] = {}
    axes = list(_symbolic_axes(model.graph))
    taken = {value.shape[axis].value for value, axis, _ in axes}
    renamed: dict[tuple[str, int | None], str] = {}
    for value, axis, size in axes:
        name, example = value.shape[axis].value, private.example_value(size)
        seen = examples.setdefault(name, [example])
        if example != seen[0]:
            if (name, example) not in renamed:
                numbered = (f"{name}_{n}" for n in range(2, len(axes) + 2))
                renamed[name, example] = next(new for new in numbered if new not in taken)
                taken.add(renamed[name, example])
            _set_axis(value, axis, renamed[name, example])
    _forget(model, {name for name, _ in renamed})


def _forget(model: ir.Model, names: Iterable[str]) -> None:
    """Make each computed size unknown that is written in terms of these names."""
    for name in names:
        for value in chain.from_iterable(node.outputs for node in model.graph.all_nodes()):
            for axis, size in enumerate(value.shape or ()):
                if isinstance(size, ir.SymbolicDim) and name in (size.value or ""):
                    _set_axis(value, axis, None)
