"""Catches a model's calls while torch.export runs it, with the arguments that its author gave."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import DimConstraints
from torch.overrides import TorchFunctionMode

from unpool.pytorch import backward, opaque, sizes
from unpool.pytorch.calls import Call, Declined
from unpool.pytorch.mappings import MAPPINGS, Mapping

_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


class TakesGradients(BaseException):
    """The trace must start again, with `gradients`. As for `Refused`, PyTorch must not catch it."""


@contextmanager
def unsolved_constraints_allowed() -> Iterator[None]:
    """PyTorch solves the relations between sizes in order to suggest `dynamic_shapes`.

    It fails on nested divisions, as in ENet, whose pools and strided convolutions must agree.
    The graph does not depend on the solution.
    """
    solve = DimConstraints.solve

    def try_to_solve(constraints: DimConstraints) -> None:
        with suppress(NotImplementedError):
            solve(constraints)

    with patch.object(DimConstraints, "solve", try_to_solve):
        yield


def _plain(argument: Any) -> Any:
    """Python's own lists and ints, where NumPy's or constant symbols were given."""
    if isinstance(argument, list | tuple):
        return [_plain(item) for item in argument]
    if isinstance(argument, np.ndarray | np.generic):
        return argument.tolist()
    return sizes.settled(argument)


class Tracer(TorchFunctionMode):
    def __init__(self, families: frozenset[str], gradients: bool) -> None:
        super().__init__()
        self._families, self._gradients = families, gradients

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # inside torch.cond; `translation` gets these
            return func(*args, **kwargs)
        if not self._gradients and (func in _AUTOGRAD or backward.in_torch_func()):
            raise TakesGradients
        for mapping in MAPPINGS:
            if mapping.target is func and (call := self._call(mapping, args, kwargs)):
                outputs = (opaque.trace_with_gradient if self._gradients else opaque.trace)(call)
                return outputs if len(outputs) > 1 else outputs[0]
        return func(*args, **kwargs)

    def _call(self, mapping: Mapping, args: Any, kwargs: Any) -> Call | None:
        if mapping.family not in self._families:
            return None
        try:
            call = mapping.mapper(*_plain(args), **{k: _plain(v) for k, v in kwargs.items()})
            if call:
                call.check()
        except Declined:
            return None  # `translation` meets it again, where it has a node to name
        return call

    @contextmanager
    def watching(self, model: torch.nn.Module) -> Iterator[None]:
        """Wrapping `forward` in place keeps the names of the model's arguments and weights."""
        forward = model.forward

        def watched(*args: Any, **kwargs: Any) -> Any:
            with self:
                return forward(*args, **kwargs)

        @wraps(forward)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # the exporter's second try
                return forward(*args, **kwargs)
            if self._gradients:
                return backward.flattened(watched, args, kwargs)
            return watched(*args, **kwargs)

        with patch.dict(vars(model), forward=wrapper):
            yield
