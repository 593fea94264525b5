"""How much smaller than usual the made-up inputs of a model must be.

A size that is small for a picture is huge for the latent input of a video decoder, which would
take minutes and tens of gigabytes on the CPU. Only a model that enlarges its input gets smaller
sizes, because the others often need sizes that they can halve several times.
"""

from math import ceil, log2, prod

import onnx_ir as ir

from unpool.graph.shapes import ShapeAnalysis, product
from unpool.io import feeds, model_files

# A model with a tensor of more than the first many elements is shrunk towards the second.
_MOST_ELEMENTS, _WANTED_ELEMENTS = 2**26, 2**22
_MOST_HALVINGS = 3


def example_halvings(model: ir.Model) -> int:
    """Return how many times `feeds.example_shape` should halve this model's dynamic sizes."""
    specs = feeds.input_specs(model.graph)
    axes = max(
        (sum(not isinstance(n, int) for n in (spec.shape or ())[1:]) for spec in specs.values()),
        default=0,
    )
    if not axes or any(spec.shape is None for spec in specs.values()):
        return 0
    example = model_files.load(model)
    for value in example.graph.inputs:
        if (name := value.name or "") in specs:
            value.shape = ir.Shape(feeds.example_shape(name, specs[name]))
    free, fixed = ShapeAnalysis(model), ShapeAnalysis(example)

    def dynamic_volume(value: ir.Value, in_example: ir.Value) -> int:
        sizes = zip(
            (free[value].shape or ())[1:], (fixed[in_example].shape or ())[1:], strict=False
        )
        return prod(n for was, n in sizes if isinstance(n, int) and not isinstance(was, int))

    before = max(map(dynamic_volume, model.graph.inputs, example.graph.inputs))
    after = max(map(dynamic_volume, model.graph.outputs, example.graph.outputs), default=0)
    volumes = [
        product(fixed[value].shape or ()) for node in example.graph for value in node.outputs
    ]
    largest = max((volume for volume in volumes if isinstance(volume, int)), default=0)
    if largest <= _MOST_ELEMENTS or after < 2 * before:
        return 0
    return min(ceil(log2(largest / _WANTED_ELEMENTS) / axes), _MOST_HALVINGS)
