"""Every use of a private part of PyTorch or its ONNX exporter, under a name of our own.

A new PyTorch release can move any of these. `tests/pytorch/test_private.py` checks each one.
"""

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch._decomp import get_decompositions
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import DimConstraints, statically_known_true
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

__all__ = ["get_decompositions", "statically_known_true"]

_C: Any = torch._C
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")  # PyTorch 2.16 has none.

AtenOperator = torch._ops.OpOverload
assume = torch._check
is_wrapper_subclass = is_traceable_wrapper_subclass  # such as a distributed or a nested tensor
has_storage: Callable[[torch.Tensor], bool] = _C._has_storage  # torch.func's wrappers have none
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled  # on any device
pop_function_mode: Callable[[], object] = _C._pop_torch_function_stack
push_function_mode: Callable[[object], None] = _C._push_on_torch_function_stack
in_torch_func: Callable[[], bool] = _C._are_functorch_transforms_active

# The loggers through which the exporter reports on itself, and not on the model.
EXPORTER_LOGGERS = ("torch.onnx._internal.exporter._registration", "onnx_ir._convenience")

# These allocate from (shape, strides, dtype) without the dispatcher, as compiled PyTorch code does.
# Unlike `torch.empty`, they do not fill the memory in deterministic mode.
empty_on_cpu = _C._dynamo.guards._empty_strided_cpu
empty_on_current_gpu = _C._dynamo.guards._empty_strided_cuda


# The same as `torch.cuda.current_device()` and `torch.cuda.current_stream(gpu).cuda_stream`, for a
# process that already has a CUDA tensor. A build of PyTorch without CUDA has neither.
current_gpu: Callable[[], int] = vars(_C).get("_cuda_getDevice", torch.cuda.current_device)
current_stream: Any = vars(_C).get("_cuda_getCurrentRawStream")


def is_exporting() -> bool:
    """Return `torch.compiler.is_exporting()`, which PyTorch 2.11's compiler takes to be True."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()  # type: ignore[attr-defined]


def in_forward_ad() -> bool:
    """Return whether tensors may carry tangents for forward-mode differentiation."""
    return forward_ad._current_level >= 0


def is_observed() -> bool:
    """Return whether a tracer, dispatch mode or transform must see each operator that runs."""
    return bool(
        _C._len_torch_dispatch_stack() or in_torch_func() or _C._is_tracing() or in_forward_ad()
    )


def innermost_function_mode() -> object:
    """Return the `TorchFunctionMode` that would see this thread's next call first, if any."""
    count = _C._len_torch_function_stack()
    return _C._get_function_stack_at(count - 1) if count else None


def with_functionals(
    forward: Callable[..., Any], replacements: dict[Any, Callable[..., Any]]
) -> Callable[..., Any]:
    """Return a copy of a PyTorch layer's `forward` that calls other functions than it names.

    The layers reach `torch.nn.functional` through the global `F` of their module.
    """
    functions = {
        name: replacements.get(value, value)
        for name, value in vars(torch.nn.functional).items()
        if callable(value)
    }
    names = forward.__globals__ | {"F": SimpleNamespace(**functions)}
    return FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its Python wrapper, which only serves `torch.func`."""
    base: Any = super(torch.autograd.Function, function)
    return base.apply


def dry_run(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a PyTorch function on tensors without data, to learn the types of its results."""

    def without_data(x: torch.Tensor) -> torch.Tensor:
        return torch.empty(x.shape, dtype=x.dtype, device=x.device)

    with nullcontext() if detect_fake_mode(args) else FakeTensorMode():
        args, kwargs = tree_map_only(torch.Tensor, without_data, (args, kwargs))
        return function(*args, **kwargs)


def run_below_autograd(
    function: Callable[..., Any], args: Any, kwargs: Any, decompositions: dict[Any, Any]
) -> Any:
    """Inside torch.export, run a function as its plain operators, the backward ones included.

    torch.export records above autograd, and so cannot see the tensors that autograd saves. This
    records below it, on the export's own symbolic tensors, and plays the record back.
    """
    leaves, structure = tree_flatten((args, kwargs))

    def run(*inputs: Any) -> Any:
        args, kwargs = tree_unflatten(inputs, structure)
        return function(*args, **kwargs)

    with (
        proxy_tensor.disable_proxy_modes_tracing(),
        proxy_tensor._temp_remove_pre_dispatch_torch_function_mode(),
    ):
        record = proxy_tensor.make_fx(run, decompositions)(*leaves)
    record.graph.eliminate_dead_code()
    record.recompile()
    return record(*leaves)


@contextmanager
def unsolved_constraints_allowed() -> Iterator[None]:
    """Let an export go on when PyTorch cannot solve the relations between its sizes.

    PyTorch solves them only to suggest `dynamic_shapes`, and fails on nested divisions such as
    ENet's. This patches a class, so only one thread may be inside at a time.
    """
    solve = DimConstraints.solve

    def try_to_solve(constraints: DimConstraints) -> None:
        with suppress(NotImplementedError):
            solve(constraints)

    with patch.object(DimConstraints, "solve", try_to_solve):
        yield


def only_value(size: torch.SymInt) -> int | None:
    """Return the value of a symbolic size if tracing has left it only one."""
    node: Any = size.node
    bounds = node.shape_env.bound_sympy(node.expr)
    return int(bounds.lower) if bounds.is_singleton() else None


def example_value(size: torch.SymInt) -> int | None:
    """Return the value that a symbolic size has for the example input."""
    node: Any = size.node
    return node.hint


def assumed_constants(size: torch.SymInt) -> set[float]:
    """Return the numbers that tracing took an expression of this symbolic size to equal.

    PyTorch makes such an assumption when it passes a dynamic value to an argument that must be a
    constant. An ONNX file keeps the number and drops the assumption.
    """
    node: Any = size.node
    environment, symbols = node.shape_env, node.expr.free_symbols
    asserts = environment.deferred_runtime_asserts.values()
    assumptions = [*environment.guards, *(each for group in asserts for each in group)]
    equations = [each.expr for each in assumptions if each.expr.is_Equality]
    return {
        float(side)
        for equation in equations
        if equation.free_symbols & symbols
        for side in equation.args
        if side.is_number
    }


def traced_node(value: Any) -> torch.fx.Node | None:
    """Return the node of the traced program that the exporter made an ONNX value from."""
    return (value.producer() or value).meta.get("node")


def argument_names(target: AtenOperator) -> list[str]:
    """Return the names of an ATen operator's arguments, in order."""
    return [argument.name for argument in target._schema.arguments]


def stock_translation(target: AtenOperator) -> Callable[..., Any] | None:
    """Return the function with which the exporter itself translates an operator, if it has one."""
    importlib.import_module("onnxscript.function_libs.torch_lib.ops")  # fills the registry
    registration = importlib.import_module("onnxscript.function_libs.torch_lib.registration")
    registry = registration.default_registry
    return registry[target.name()].overloads[0] if target.name() in registry else None


def record_nodes(nodes: Sequence[Any]) -> None:
    """From inside a translation function, add ONNX nodes to the graph that is being written."""
    importlib.import_module("onnxscript.evaluator").default().nodes.extend(nodes)
