"""Times a model as TensorRT engines: with all plugins, with only those needed, and with none."""

import logging
import tempfile
from functools import partial
from pathlib import Path

from torch import Tensor

from unpool import trt
from unpool.bench.timing import wall_times
from unpool.errors import UnpoolError
from unpool.io.atomic import PathLike
from unpool.passes.convert import convert

# The column of each engine, with the `target` of its file and the `plugins` of its build.
VARIANTS = {
    "tensorrt all": ("default", "all"),
    "tensorrt needed": ("default", "needed"),
    "tensorrt portable": ("portable", "all"),
}
_log = logging.getLogger(__name__)


def unavailable_reason() -> str | None:
    """Return why no engine can be timed on this machine, or None if one can."""
    status = trt.status()
    return status.cannot_build or status.cannot_run


def engine_times(model: PathLike, x: Tensor) -> dict[str, float]:
    """Build and time each of `VARIANTS`, one after the other.

    Args:
        model: A file from `unpool.export`, with one input of a fixed shape.
        x: The input, on the GPU. Outputs stay there too.

    Returns:
        The median wall time of `Engine.run`, in microseconds, by variant. A variant that cannot
        be built is left out, with a warning.
    """
    times: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        for variant, (target, plugins) in VARIANTS.items():
            source, plan = model, Path(folder, "model.engine")
            try:
                if target != "default":
                    convert(model, source := Path(folder, "model.onnx"), target=target)
                trt.build_engine(source, plan, plugins=plugins)
            except UnpoolError as error:
                _log.warning("%s is not timed: %s", variant, error)
                continue
            engine = trt.Engine(plan)
            times |= wall_times({variant: partial(engine.run, dict.fromkeys(engine.inputs, x))})
            engine.close()
    return times
