"""Arrays to run a model on: read from a file, checked against the model's inputs, or random."""

import zipfile
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from unpool.errors import UnpoolError, quoted
from unpool.io.atomic import PathLike

Feed = dict[str, np.ndarray]
FLOAT_TYPES = ("bfloat16", "float16", "float32", "float64")  # from the least precise to the most


class InputSpec(NamedTuple):
    """The type and shape of a model's input. A dynamic size is its name, or None."""

    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None

    def accepts_shape(self, shape: Sequence[int]) -> bool:
        return self.shape is None or (
            len(self.shape) == len(shape)
            and all(n == d for d, n in zip(self.shape, shape, strict=True) if isinstance(d, int))
        )


def is_float(array: np.ndarray) -> bool:
    return array.dtype.name in FLOAT_TYPES


def input_specs(graph: ir.Graph) -> dict[str, InputSpec]:
    """Describe the inputs that a caller must feed. Raises UnpoolError if one is not a tensor."""
    specs = {}
    for value in graph.inputs:
        if value.is_initializer():
            continue
        if not isinstance(value.type, ir.TensorType):
            raise UnpoolError(f"only tensors can be fed, and {value.name!r} is not one")
        shape = None
        if value.shape is not None:
            sizes = (d if isinstance(d, int) else d.value for d in value.shape)
            shape = tuple(None if isinstance(d, int) and d < 0 else d for d in sizes)
        specs[value.name or ""] = InputSpec(value.type.dtype.numpy(), shape)
    return specs


def read_arrays(path: PathLike) -> np.ndarray | Feed:
    """Read the array in a .npy file, or the named arrays in a .npz file."""
    try:
        with open(path, "rb") as file:
            loaded = np.load(file)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise UnpoolError(f"cannot read {quoted(path)}: {error.strerror}") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UnpoolError(f"{quoted(path)} is not a whole .npy or .npz file of numbers") from error


def to_numpy(given: Any) -> np.ndarray:
    """Bring a NumPy, PyTorch or GPU array to the host. A PyTorch tensor is always copied."""
    if hasattr(given, "detach"):
        tensor = given.detach().to("cpu", copy=True).contiguous()
        if str(tensor.dtype) == "torch.bfloat16":  # which PyTorch cannot hand to NumPy
            return tensor.float().numpy().astype(ir.DataType.BFLOAT16.numpy())
        return tensor.numpy(force=True)
    on_gpu = hasattr(given, "__cuda_array_interface__")
    try:
        return np.asarray(given.get() if on_gpu else given, order="C")
    except ValueError as error:
        raise UnpoolError(f"an input is not an array: {error}") from error


def by_name(specs: Mapping[str, InputSpec], given: Any) -> Feed:
    """Name an array, a sequence of arrays or a dictionary of them after the model's inputs."""
    if not isinstance(given, Mapping):
        arrays = list(given) if isinstance(given, tuple | list) else [given]
        if len(arrays) != len(specs):
            raise UnpoolError(f"the model takes {list(specs)}, but {len(arrays)} inputs were given")
        given = dict(zip(specs, arrays, strict=True))
    if set(given) != set(specs):
        raise UnpoolError(f"the model takes {list(specs)}, not {list(given)}")
    return {name: to_numpy(given[name]) for name in specs}


def checked_feed(
    specs: Mapping[str, InputSpec], given: Any, convertible: Collection[str] = ()
) -> Feed:
    """Return the user's inputs in the model's order, or raise UnpoolError if they do not fit.

    An array of one of the `convertible` types is cast to the floating-point type of its input.
    """
    feed = by_name(specs, given)
    for name, spec in specs.items():
        array = feed[name]
        if array.dtype.name in convertible and spec.dtype.name in FLOAT_TYPES:
            feed[name] = array.astype(spec.dtype, copy=False)
        elif array.dtype != spec.dtype:
            raise UnpoolError(f"input {name!r} must be {spec.dtype}, not {array.dtype}")
        check_shape(name, spec, array.shape)
    return feed


def check_shape(name: str, spec: InputSpec, shape: Sequence[int]) -> None:
    if not spec.accepts_shape(shape):
        raise UnpoolError(f"input {name!r} must be {list(spec.shape or ())}, not {list(shape)}")


def example_shape(name: str, spec: InputSpec, halvings: int = 0) -> tuple[int, ...]:
    """Choose small sizes for an input's dynamic axes, unequal for height and width."""
    if spec.shape is None:
        raise UnpoolError(f"the model does not give the rank of {name!r}, so give inputs")
    return tuple(
        size if isinstance(size, int) else (32 + 16 * (axis % 2)) >> halvings if axis else 2
        for axis, size in enumerate(spec.shape)
    )


def random_array(
    name: str, spec: InputSpec, shape: Sequence[int], rng: np.random.Generator
) -> np.ndarray:
    """Draw standard normal floats, any bytes, or 0 and 1 for integers that may be indices."""
    dtype = spec.dtype
    if dtype.name in FLOAT_TYPES:
        return np.asarray(rng.standard_normal(shape), dtype)
    if dtype.kind not in "iub":
        raise UnpoolError(f"input {name!r} has the type {dtype}, so give inputs")
    low, high = {"uint8": (0, 256), "int8": (-128, 128)}.get(dtype.name, (0, 2))
    return np.asarray(rng.integers(low, high, shape), dtype)
