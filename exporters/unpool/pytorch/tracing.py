"""Catches a model's calls while torch.export runs it, with the arguments that its author gave."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from unpool.passes.report import family_of
from unpool.pytorch import backward, dynamic_axes, library, mappings, private
from unpool.pytorch.calls import Declined
from unpool.pytorch.rewrites import REWRITES

_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


class TakesGradients(BaseException):
    """The model takes gradients, so the trace must start again with `gradients=True`.

    As with `Refused`, PyTorch must not catch it.
    """


class Tracer(TorchFunctionMode):
    """Turns each call of the chosen families into our operator, before PyTorch takes it apart.

    Args:
        families: The families to replace.
        gradients: Whether to record the backward pass of a model that takes gradients.
    """

    def __init__(self, families: frozenset[str], gradients: bool) -> None:
        super().__init__()
        self._families, self._gradients = families, gradients

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # inside torch.cond; `translation` gets these
            return func(*args, **kwargs)
        if not self._gradients and (func in _AUTOGRAD or private.in_torch_func()):
            raise TakesGradients
        if rewrite := REWRITES.get(func):
            keywords = {name: mappings.plain(value) for name, value in kwargs.items()}
            with self:
                result = rewrite(*mappings.plain(args), **keywords)
            if result is not None:
                return result
        try:
            call = mappings.call_for(func, args, kwargs)
        except Declined:
            call = None  # `translation` meets it again, and has a node to name in the report
        if call is not None:
            dynamic_axes.refuse_left_adaptive_pool(call, self._families)
        if call is None or family_of(call.op) not in self._families:
            return func(*args, **kwargs)
        outputs = library.dispatch(call)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    @contextmanager
    def watching(self, model: torch.nn.Module) -> Iterator[None]:
        """Wrap the model's `forward` in place, which keeps the names of its inputs and weights."""
        forward = model.forward

        def watched(*args: Any, **kwargs: Any) -> Any:
            with self:
                return forward(*args, **kwargs)

        @wraps(forward)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # the exporter's second attempt
                return forward(*args, **kwargs)
            if self._gradients:
                return backward.with_backward_pass(watched, args, kwargs)
            return watched(*args, **kwargs)

        with patch.dict(vars(model), forward=wrapper):
            yield
