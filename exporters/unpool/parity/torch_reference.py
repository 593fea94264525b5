"""A PyTorch module as the reference, watched operator by operator."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from unpool.parity.comparison import Expected, carried_tolerance
from unpool.parity.reference import Feed, Pool, RefusedError, Trace, expect

_POOL_RANKS = {
    "max_pool2d_with_indices": 2,
    "max_pool3d_with_indices": 3,
    "adaptive_max_pool2d": 2,
    "adaptive_max_pool3d": 3,
}
# How the names of the operators begin that do no arithmetic on values. Views are found otherwise.
_SELECTING = (
    *("max_pool", "max_unpool", "adaptive_max_pool", "upsample_nearest", "_upsample_nearest"),
    *("reflection_pad", "replication_pad", "constant_pad", "pixel_", "cat", "stack", "flip"),
    *("roll", "repeat", "gather", "index_select", "clone", "copy_", "_to_copy", "_unsafe_view"),
    *("squeeze", "unsqueeze", "zeros", "new_zeros", "full", "new_full"),
)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A copy, since the module may yet write to the tensor."""
    tensor = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def _to_torch(array: np.ndarray, device: Any) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return _to_torch(array.view(np.int16), device).view(torch.bfloat16)
    return torch.from_numpy(array.copy()).to(device)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _in_order(unpool: Any, x: torch.Tensor, indices: torch.Tensor, *rest: Any) -> torch.Tensor:
    """Only on one CPU thread does PyTorch always let the last of equal indices win."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return unpool(x.cpu(), indices.cpu(), *rest).to(x.device)
    finally:
        torch.set_num_threads(threads)


class _Watcher(TorchDispatchMode):
    def __init__(
        self, replaced: Mapping[str, np.ndarray], pools: bool, values: bool, chosen: float | None
    ) -> None:
        super().__init__()
        self.trace = Trace()
        self._replaced, self._pools, self._values, self._chosen = replaced, pools, values, chosen
        self._tolerances: dict[int, float] = {}  # by storage, which views share

    def _tolerance(self, tensor: torch.Tensor) -> float:
        return self._tolerances.get(tensor.untyped_storage().data_ptr(), 0.0)

    def expected(self, name: str, tensor: torch.Tensor) -> Expected:
        return expect(name, to_numpy(tensor), self._tolerance(tensor), self._chosen)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        result: Any
        if name in _POOL_RANKS and self._pools:
            result = self._pool(func, name, *args)
        elif name in ("max_unpool2d", "max_unpool3d"):
            result = _in_order(func, *args)
        else:
            result = func(*args, **(kwargs or {}))
        selects = func.is_view or (name.startswith(_SELECTING) and "backward" not in name)
        operands = [self._tolerance(t) for t in _tensors((args, kwargs)) if t.is_floating_point()]
        for tensor in _tensors(result):
            dtype = str(tensor.dtype).removeprefix("torch.")
            tolerance = carried_tolerance(operands, not selects, dtype)
            self._tolerances[tensor.untyped_storage().data_ptr()] = tolerance
            if self._values and not tensor.is_complex():
                self.trace.values.append(self.expected(name, tensor))
        return result

    def _pool(self, func: Any, op: str, x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
        name = f"pool {len(self.trace.pools) + 1} ({op})"
        own = self.expected(f"input of {name}", x)
        if own.name in self._replaced:
            x = _to_torch(self._replaced[own.name], x.device)
        y, indices = func(x, *rest)
        chosen = self.expected(f"indices of {name}", indices)
        self.trace.pools.append(Pool(name, own, chosen, _POOL_RANKS[op]))
        if chosen.name in self._replaced:
            indices.copy_(_to_torch(self._replaced[chosen.name], x.device))
        return y, indices


class TorchReference:
    def __init__(self, module: torch.nn.Module, tolerance: float | None) -> None:
        self._module, self._tolerance = module, tolerance
        self._arguments: Any = None
        weight = next(iter([*module.parameters(), *module.buffers()]), None)
        self._device = "cpu" if weight is None else weight.device

    def take_arguments(self, arguments: tuple[Any, ...]) -> list[Any]:
        """The arrays among the module's arguments. Every run keeps the others, and the nesting."""
        self._arguments = arguments
        return [leaf for leaf in pytree.tree_leaves(arguments) if _is_array(leaf)]

    def run(
        self, feed: Feed, replaced: Mapping[str, np.ndarray], *, pools: bool, values: bool
    ) -> Trace:
        tensors = (_to_torch(array, self._device) for array in feed.values())
        if self._arguments is None:
            arguments = tuple(tensors)
        else:
            arguments = pytree.tree_map(
                lambda leaf: next(tensors) if _is_array(leaf) else leaf, self._arguments
            )
        watcher = _Watcher(replaced, pools, values, self._tolerance)
        try:
            # Gradients stay on: the module may return some.
            with self._as_deployed(), watcher:
                outputs = _tensors(self._module(*arguments))
        except Exception as error:
            raise RefusedError(f"{type(error).__name__}: {error}") from error
        watcher.trace.outputs = [watcher.expected("", tensor) for tensor in outputs]
        return watcher.trace

    @contextmanager
    def _as_deployed(self) -> Iterator[None]:
        """In evaluation mode, which also leaves batch statistics alone, and without TF32."""
        training = [module for module in self._module.modules() if module.training]
        cudnn = torch.backends.cudnn
        try:
            for module in training:
                module.training = False
            with torch.inference_mode(False), cudnn.flags(cudnn.enabled, allow_tf32=False):
                yield
        finally:
            for module in training:
                module.training = True


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | np.ndarray)
