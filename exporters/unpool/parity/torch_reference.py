"""A PyTorch module as the reference, watched operator by operator."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from unpool.io.feeds import Feed, is_float, to_numpy
from unpool.parity.comparison import Expected
from unpool.parity.reference import Detail, Pool, RefusedError, Trace
from unpool.parity.rounding import Rounding, add_noise

_POOL_RANKS = {
    "max_pool2d_with_indices": 2,
    "max_pool3d_with_indices": 3,
    "adaptive_max_pool2d": 2,
    "adaptive_max_pool3d": 3,
}
# How the names begin of the operators that do no arithmetic on values. Views count as well.
_SELECTING = (
    *("max", "min", "amax", "amin", "adaptive_max_pool", "upsample_nearest", "_upsample_nearest"),
    *("reflection_pad", "replication_pad", "constant_pad", "pixel_", "cat", "stack", "flip"),
    *("roll", "repeat", "gather", "index_select", "clone", "copy_", "_to_copy", "_unsafe_view"),
    *("squeeze", "unsqueeze", "zeros", "new_zeros", "full", "new_full", "ones", "new_ones"),
    *("where", "masked_fill", "topk", "sort", "empty", "new_empty"),
)
# Noise on the operands of a comparison would break an equality that holds exactly.
_DECIDING = ("arg", "_local_scalar", "bucketize", "searchsorted", "isclose", "isin", "nonzero")
_COMPARISONS = ("eq", "equal", "ne", "lt", "le", "gt", "ge")
_MATRIX_OPERATORS = ("convolution", "_convolution", "mm", "addmm", "bmm", "baddbmm")


def _to_torch(array: np.ndarray, device: torch.device) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return _to_torch(array.view(np.int16), device).view(torch.bfloat16)
    return torch.from_numpy(array.copy()).to(device)


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor | np.ndarray)


def _storage(tensor: torch.Tensor) -> int:
    """A key that a tensor shares with its views."""
    return tensor.untyped_storage().data_ptr()


def _unpool_in_order(unpool: Any, x: torch.Tensor, indices: torch.Tensor, *rest: Any) -> Any:
    """Only on one CPU thread does PyTorch always let the last of equal indices win."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return unpool(x.cpu(), indices.cpu(), *rest).to(x.device)
    finally:
        torch.set_num_threads(threads)


class _Watcher(TorchDispatchMode):
    """Records one run, forces indices on its pools, and adds noise as `onnx_noise` does."""

    def __init__(
        self,
        inputs: list[torch.Tensor],
        detail: Detail,
        forced: Mapping[str, np.ndarray],
        noise: Rounding | None,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self._detail, self._forced, self._noise, self._generator = detail, forced, noise, generator
        self._computed: dict[int, bool] = {}  # whether a storage has been through arithmetic
        self._data = dict.fromkeys(map(_storage, inputs), True)  # whether it depends on an input
        self._types = {str(tensor.dtype).removeprefix("torch.") for tensor in inputs} - {"int8"}
        self.trace = Trace(computes_in=self._types)

    def expected(self, name: str, tensor: torch.Tensor) -> Expected:
        computed = tensor.is_floating_point() and self._computed.get(_storage(tensor), False)
        return Expected(name, to_numpy(tensor), exact=not computed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, operands = func.overloadpacket.__name__, _tensors((args, kwargs))
        selects = (
            func.is_view or name in ("index", "embedding", "scatter") or name.startswith(_SELECTING)
        )
        computes = not selects or "backward" in name
        is_data = any(self._data.get(_storage(x), False) for x in operands)
        computed = computes or any(
            self._computed.get(_storage(x), False) for x in operands if x.is_floating_point()
        )
        if self._noise and computes and not (name in _COMPARISONS or name.startswith(_DECIDING)):
            noise = self._noise if is_data else self._noise.for_constants
            result = self._call_with_noise(func, name, args, kwargs or {}, noise)
        else:
            result = self._call(func, name, args, kwargs or {})
        for y in _tensors(result):
            self._computed[_storage(y)], self._data[_storage(y)] = computed, is_data
            if is_data and y.is_floating_point():
                self._types.add(str(y.dtype).removeprefix("torch."))
            if self._detail >= Detail.ALL_VALUES and not y.is_complex():
                self.trace.values.append(self.expected(name, y))
        return result

    def _call(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name in ("max_unpool2d", "max_unpool3d"):
            return _unpool_in_order(func, *args)
        result = func(*args, **kwargs)
        if name in _POOL_RANKS and self._detail >= Detail.POOLS:
            label, indices = f"pool {len(self.trace.pools) + 1} ({name})", result[1]
            x = self.expected(label, args[0])
            self.trace.pools.append(Pool(label, x, to_numpy(indices), _POOL_RANKS[name]))
            if label in self._forced:
                indices.copy_(_to_torch(self._forced[label], indices.device))
        return result

    def _call_with_noise(
        self, func: Any, name: str, args: Any, kwargs: Any, noise: Rounding
    ) -> Any:
        is_product = name in _MATRIX_OPERATORS
        data = [x for x in _tensors(args) if self._data.get(_storage(x))]
        is_residual = name in ("add", "add_") and len(data) == 2

        def noisy(x: torch.Tensor, share: float, error: float = 0.0) -> torch.Tensor:
            wide = x if x.dtype == torch.float64 else x.float()
            uniform = torch.empty_like(wide).uniform_(-1, 1, generator=self._generator)
            return add_noise(wide, uniform, noise, share=share, error=error).to(x.dtype)

        def needs_noise(i: int, x: object) -> bool:
            if not isinstance(x, torch.Tensor) or not x.is_floating_point():
                return False
            is_written = i == 0 and func._schema.is_mutable
            is_exponent = i == 1 and name.startswith("pow")
            has_noise = self._data.get(_storage(x)) and self._computed.get(_storage(x))
            return not (is_written or is_exponent) and (
                not has_noise or (is_product and noise.int8)
            )

        def operand(x: torch.Tensor) -> torch.Tensor:
            size = None if self._data.get(_storage(x)) else x.numel()
            return noisy(x, noise.share_of_largest(is_product, size))

        operands = (operand(x) if needs_noise(i, x) else x for i, x in enumerate(args))
        result = func(*operands, **kwargs)
        for y in _tensors(result):
            if y.is_floating_point():
                share = noise.quantization * (is_product or is_residual)
                y.copy_(noisy(y, share, noise.function_error(name)))
        return result


class TorchReference:
    def __init__(self, module: torch.nn.Module, seed: int) -> None:
        self._module = module
        self._arguments: tuple[object, ...] | None = None
        self._given_types: list[np.dtype] | None = None
        weights = [*module.parameters(), *module.buffers()]
        self._device = weights[0].device if weights else torch.device("cpu")
        floats = (to_numpy(w.new_empty(0)).dtype for w in weights if w.is_floating_point())
        self._weight_type = next(floats, None)
        self._generator = torch.Generator(self._device).manual_seed(seed)

    def weights(self) -> list[np.ndarray]:
        tensors = (*self._module.parameters(), *self._module.buffers())
        return [to_numpy(tensor) for tensor in tensors if tensor.is_floating_point()]

    def take_arguments(self, arguments: tuple[object, ...]) -> list[np.ndarray]:
        """Return the arrays among the arguments. Every run keeps the others, and the nesting."""
        arrays = [to_numpy(leaf) for leaf in pytree.tree_leaves(arguments) if _is_array(leaf)]
        self._arguments, self._given_types = arguments, [array.dtype for array in arrays]
        return arrays

    def run(
        self,
        feed: Feed,
        detail: Detail = Detail.OUTPUTS,
        forced: Mapping[str, np.ndarray] | None = None,
        noise: Rounding | None = None,
    ) -> Trace:
        # The model may take another floating-point type than the module, whose weights then tell.
        given = self._given_types or [array.dtype for array in feed.values()]
        as_weights = [self._weight_type if is_float(a) else a.dtype for a in feed.values()]
        try:
            return self._run(feed, given, detail, forced or {}, noise)
        except RefusedError:
            if self._weight_type is None or as_weights == given:
                raise
            return self._run(feed, as_weights, detail, forced or {}, noise)

    def _run(
        self,
        feed: Feed,
        types: list[Any],
        detail: Detail,
        forced: Mapping[str, np.ndarray],
        noise: Rounding | None,
    ) -> Trace:
        pairs = zip(feed.values(), types, strict=True)
        tensors = [_to_torch(array.astype(dtype), self._device) for array, dtype in pairs]
        arguments, unused = tuple(tensors), iter(tensors)
        if self._arguments is not None:
            arguments = pytree.tree_map_only(_is_array, lambda _: next(unused), self._arguments)
        watcher = _Watcher(tensors, detail, forced, noise, self._generator)
        try:
            # Gradients stay on: the module may return some.
            with self._as_deployed(), watcher:
                outputs = _tensors(self._module(*arguments))
        except Exception as error:
            raise RefusedError(f"{type(error).__name__}: {error}") from error
        watcher.trace.outputs = [watcher.expected("", tensor) for tensor in outputs]
        watcher.trace.input_types = types
        return watcher.trace

    @contextmanager
    def _as_deployed(self) -> Iterator[None]:
        """Run in evaluation mode, which also leaves batch statistics alone, and without TF32."""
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
