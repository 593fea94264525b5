"""Raising ONNX Runtime's errors as UnpoolError, while they keep their own type too."""

from functools import cache
from types import TracebackType

from unpool.errors import UnpoolError


@cache
def _combined_type(original: type[Exception]) -> type[Exception]:
    def reduce(error: Exception) -> tuple[object, ...]:
        # Pickle cannot find a class that was made at run time by its name.
        return _combined_error, (original, error.args), vars(error)

    return type(original.__name__, (UnpoolError, original), {"__reduce__": reduce})


def _combined_error(original: type, args: tuple[object, ...]) -> Exception:
    return _combined_type(original)(*args)


class TranslatedErrors:
    """A context manager in which ONNX Runtime's errors also become UnpoolError."""

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, _type: object, error: BaseException | None, _traceback: TracebackType | None
    ) -> None:
        if not isinstance(error, Exception):
            return
        original = type(error)
        if original in (RuntimeError, ValueError) or original.__module__.startswith("onnxruntime"):
            raise _combined_error(original, error.args) from None
