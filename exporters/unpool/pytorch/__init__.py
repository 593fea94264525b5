"""Everything that needs PyTorch: export, differentiable operators and `accelerate`.

| module | job |
|---|---|
| `mappings`, `calls` | which of our operators does each PyTorch call, and what its gradient is |
| `library`, `gradients`, `eager` | our operators on tensors: traced, differentiated and run |
| `accelerating` | redirects a model's calls to them for training |
| `exporting`, `tracing`, `translation` | `export`: traces a model, and writes the ONNX nodes |
| `private` | the only module that uses private parts of PyTorch |
"""

from unpool.errors import import_optional

import_optional("torch", "torch")
