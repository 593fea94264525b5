"""Words an export's failure: what went wrong, and in which layer."""

from collections.abc import Iterator
from traceback import walk_tb

import torch

from unpool.errors import UnpoolError, printable
from unpool.pytorch.calls import Refused

_MAX_CAUSE_LENGTH = 500


def export_error(error: BaseException, model: object) -> UnpoolError:
    """Return the error that a user should see for one that stopped the export of `model`."""
    chain = list(_causes(error))
    layers = (layer for each in reversed(chain) for layer in _layers(each, model))
    place = printable(next(layers, "the model"))
    if isinstance(chain[-1], Refused | UnpoolError):
        return UnpoolError(f"cannot export {place}: {chain[-1]}")
    lines = [line.strip() for line in str(chain[-1]).splitlines() if line.strip()]
    cause = f"{type(chain[-1]).__name__}: {' '.join(lines[:2])[:_MAX_CAUSE_LENGTH]}"
    return UnpoolError(f"PyTorch cannot export {place}: {cause}")


def _causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if error.__cause__ and not isinstance(error, UnpoolError):
        yield from _causes(error.__cause__)


def _layers(error: BaseException, model: object) -> Iterator[str]:
    """Yield the layers that were being traced or translated, from the innermost."""
    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    names = {id(module): name for name, module in modules}
    for frame, _ in reversed(list(walk_tb(error.__traceback__))):
        module, node = frame.f_locals.get("self"), frame.f_locals.get("node")
        if name := names.get(id(module)):
            yield f"the layer '{name}' ({type(module).__name__})"
        elif isinstance(node, torch.fx.Node):
            for name, kind in reversed((node.meta.get("nn_module_stack") or {}).values()):
                if name and not str(kind).startswith("_empty"):
                    yield f"the layer '{name}' ({str(kind).rpartition('.')[2]})"
