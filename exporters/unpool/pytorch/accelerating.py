"""`accelerate`: runs a model's pools, unpools, upsamples and pads on our kernels."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from types import CodeType, MethodType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from unpool import native
from unpool.errors import UnpoolError
from unpool.pytorch import eager, library, mappings, private
from unpool.pytorch.calls import Call, Declined, Refused
from unpool.pytorch.eager import PLAIN_TYPES

Model = TypeVar("Model", bound=Callable[..., Any])

_TARGETS = list(mappings.MAPPINGS)
_MAPPED = frozenset(_TARGETS)
# Of PyTorch's own layers only these, and convolutions with a padding mode, make such calls.
_LAYER_MODULES = tuple(f"torch.nn.modules.{name}" for name in ("pooling", "padding", "upsampling"))
# The layers of these modules run no code but PyTorch's, and make many calls for the work they do.
_SIMPLE_MODULES = _LAYER_MODULES + tuple(
    f"torch.nn.modules.{name}"
    for name in ("activation", "batchnorm", "dropout", "instancenorm", "normalization")
)


def accelerate(model: Model) -> Model:
    """Make a model run its pools, unpools, nearest upsamples and pads on unpool's kernels.

    This covers layers and functional calls, in the forward and the backward pass. Any call that the
    kernels do not take stays with PyTorch. The model keeps its class and its state dict, and it
    can still be copied, pickled, compiled and exported.

    Args:
        model: A `torch.nn.Module`, which is changed in place, or a function of tensors.

    Returns:
        The same module, or a wrapper of the function.

    Raises:
        UnpoolError: If `model` is not callable, or is a TorchScript module.
    """
    if isinstance(model, torch.jit.ScriptModule):
        raise UnpoolError("accelerate cannot see into TorchScript; give it the original module")
    if isinstance(model, nn.Module):
        # Each layer is wrapped, so that it is also covered when it is called or recomputed alone.
        for caller in list(filter(_may_make_calls, model.modules())):
            for layer in filter(_is_simple_layer, caller.modules()):
                layer.forward = _LayerForward(layer)
            if not isinstance(caller.forward, _Forward):
                caller.forward = _Forward(caller)
        return model
    if not callable(model):
        raise UnpoolError(f"accelerate takes a module or a function, not {type(model).__name__}")
    wrapper: Any = wraps(model)(lambda *args, **kwargs: _redirected(model, args, kwargs))
    return wrapper


def _is_simple_layer(module: nn.Module) -> bool:
    return type(module).__module__ in _SIMPLE_MODULES and "forward" not in vars(module)


def _may_make_calls(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    home = getattr(module.forward, "__module__", None) or ""
    return (
        not home.startswith("torch.nn.")
        or home in _LAYER_MODULES
        or getattr(module, "padding_mode", "zeros") != "zeros"
    )


class _Forward:
    """Stands in for a module's `forward`. Unlike a closure, it follows the module into a copy."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.replaced = module, vars(module).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original `forward`, from which `inspect.signature` reads the arguments."""
        if self.replaced is not None:
            return self.replaced
        return MethodType(type(self.module).forward, self.module)

    @property
    def __code__(self) -> CodeType:
        """The original's code, in which `torch.export` looks up where it was written."""
        return self.__wrapped__.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None:
            return _redirected(self.replaced, args, kwargs)
        return _redirected(type(self.module).forward, (self.module, *args), kwargs)


class _LayerForward(_Forward):
    """Runs one of PyTorch's own layers outside `_Redirect`, which slows down every call it sees."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if is_dynamo_compiling() or private.is_exporting() or private.is_observed():
            return _redirected(type(module).forward, (module, *args), kwargs)
        forward = _calling_our_kernels(type(module).forward)
        if type(private.innermost_function_mode()) is not _Redirect:
            return forward(module, *args, **kwargs)
        mode = private.pop_function_mode()
        try:
            return forward(module, *args, **kwargs)
        finally:
            private.push_function_mode(mode)


@cache
def _calling_our_kernels(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Return a layer's `forward` with our functions in place of PyTorch's, if it needs any."""
    if forward.__module__ not in _LAYER_MODULES:
        return forward

    def ours(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: _replace(function, args, kwargs)

    return private.with_functionals(forward, {function: ours(function) for function in _MAPPED})


def _redirected(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if private.is_exporting() or torch.jit.is_tracing():
        return function(*args, **kwargs)  # a file gets PyTorch's calls, or what `export` chooses
    if not is_dynamo_compiling() and type(private.innermost_function_mode()) is _Redirect:
        return function(*args, **kwargs)
    with _Redirect():
        return function(*args, **kwargs)


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            for number, target in enumerate(_TARGETS):
                if func is target:
                    return _replace_in_graph(number, *args, **(kwargs or {}))
        elif func in _MAPPED:
            return _replace(func, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)


@torch.compiler.allow_in_graph
def _replace_in_graph(number: int, *args: Any, **kwargs: Any) -> Any:
    return _replace(_TARGETS[number], args, kwargs)


class _Shortcut(NamedTuple):
    """How to repeat a call whose arguments have the same signatures as before."""

    launcher: eager.Launcher | None  # None leaves the call to PyTorch
    input_count: int = 0  # the operator's inputs are this many leading arguments
    cast: torch.dtype | None = None


_shortcuts = eager.Cache()


def _replace(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Do one of the calls in `MAPPINGS` with our kernels if they take it, and else with PyTorch."""
    if not args or type(args[0]) not in PLAIN_TYPES or private.is_observed():
        return _replace_anew(func, args, kwargs)
    x = args[0]
    if x.layout is not torch.strided:
        return _replace_anew(func, args, kwargs)
    autocast = private.any_autocast() and _autocast_type(x)
    known = func, autocast, eager.signature(x), *kwargs
    others: Any = *args[1:], *kwargs.values()
    try:  # most calls have only numbers and tuples, which are their own keys
        shortcut = _shortcuts.get((known, others))
    except TypeError:
        shortcut = None
    if shortcut is None:
        if (others := eager.argument_keys(others)) is None:
            return _replace_anew(func, args, kwargs)
        key = known, others
        shortcut = _shortcuts.get(key) or _shortcuts.keep(key, _shortcut(func, args, kwargs))
    launcher, input_count, cast = shortcut
    if launcher is None:
        return func(*args, **kwargs) if input_count == 0 else _replace_anew(func, args, kwargs)
    if cast:
        x = x.to(cast)
    return launcher(x) if input_count == 1 else launcher(x, args[1])


def _shortcut(func: Callable[..., Any], args: Any, kwargs: Any) -> _Shortcut:
    call = _our_call(func, args, kwargs)
    if call is None:
        return _Shortcut(None)
    if len(args) < len(call.inputs) or any(map(_differ, args[1:], call.inputs[1:])):
        return _Shortcut(None, len(call.inputs))  # its tensors are elsewhere among the arguments
    try:
        launcher = eager.prepare(call)
    except UnpoolError:
        return _Shortcut(None)
    dtype = call.inputs[0].dtype
    return _Shortcut(launcher, len(call.inputs), None if dtype == args[0].dtype else dtype)


def _differ(argument: Any, tensor: Tensor) -> bool:
    return argument is not tensor


def _replace_anew(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    call = _our_call(func, args, kwargs)
    return func(*args, **kwargs) if call is None else _result(library.run(call))


def _our_call(func: Callable[..., Any], args: Any, kwargs: Any) -> Call | None:
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if not tensors or not all(map(_is_supported, tensors)):
        return None
    try:
        call = mappings.call_for(func, args, kwargs)
    except (Declined, Refused):
        return None
    if call is None or not (private.any_autocast() and _autocast_type(call.inputs[0])):
        return call
    # Autocast widens the input of some of these calls, and later layers may depend on that.
    results = private.dry_run(func, args, kwargs)
    dtype = (results if isinstance(results, Tensor) else results[0]).dtype
    return Call(call.op, [call.inputs[0].to(dtype), *call.inputs[1:]], call.attributes, call.size)


def _is_supported(x: Tensor) -> bool:
    has_kernels = x.is_cpu or (x.is_cuda and bool(native.cuda_architectures()))
    return has_kernels and x.layout is torch.strided and not private.is_wrapper_subclass(x)


def _autocast_type(x: Tensor) -> torch.dtype | None:
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _result(outputs: Sequence[Tensor]) -> eager.Result:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
