"""Export from PyTorch.

`mappings` says which operator does each PyTorch call. `tracing` applies it to the calls that a
model makes, before PyTorch bakes sizes in or takes a call apart. `translation` applies it to the
ATen operators that remain, and writes the nodes of both.
"""

from unpool.errors import import_optional

import_optional("torch", "torch")
import_optional("onnxscript", "torch")

from unpool.pytorch.exporting import export  # noqa: E402
from unpool.pytorch.translation import translation_table  # noqa: E402

__all__ = ["export", "translation_table"]
