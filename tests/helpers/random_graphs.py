"""Seeded random ONNX models of standard operators, with the misleading shapes that real files have.

Each model is grown while the true shape of every value is tracked for two runs of different sizes,
so that every node is valid in both.
"""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_MOST_ELEMENTS = 6000
ACTIVATIONS = ("Relu", "Relu", "LeakyRelu", "PRelu", "Elu", "SiLU", "Tanh", "Sigmoid")
ACTIVATIONS += ("HardSigmoid", "HardSwish")


class Value(NamedTuple):
    name: str
    shapes: np.ndarray  # one row for each run
    rounded: bool = False  # whether its elements were computed, and not merely copied

    @property
    def channels(self):
        return int(self.shapes[0, 1])

    @property
    def sizes(self):
        return self.shapes[:, 2:]

    def resized(self, name, sizes):
        return Value(name, np.hstack([self.shapes[:, :2], sizes]), self.rounded)


class RandomGraph:
    """`model` is as a user has it, `truth` lacks its misleading shapes, and `feeds` are two runs.

    With `jitter`, the computed values that pools take indices from get noise of that relative size.
    That shows whether rounding alone could move an index.
    """

    def __init__(self, seed, jitter=0.0):
        self.rng, self.jitter = np.random.default_rng(seed), jitter
        self.opset = self.pick([11, 13, 17, 18, 19, 21])
        self.dtype = np.dtype(np.float16 if self.chance(0.12) else np.float32)
        self.rank = self.pick([1, 2, 2, 2, 3])
        self.nodes, self.constants, self.count, self.depth = [], [], 0, 0
        self.values, self.pools, self.switches, self.integers = [], [], [], []
        self.opaque_names = []
        self.dynamic = self.chance(0.6)
        inputs = self._inputs(self.dynamic)
        for _ in range(self.rng.integers(2, 11)):
            self.step()
        results = {v.name for v in self.values[len(inputs) :] if self.chance(0.15)}
        read = {name for node in self.nodes for name in node.input}
        results |= {v.name for v in self.values[len(inputs) :] if v.name not in read}
        if not results:
            results = {self.add("Neg", self.values[0].name)}
        outputs = [self.info(name) for name in sorted(results)]
        outputs += [self.info(name, TensorProto.INT64) for name in self.integers]
        if seed % 16 == 5:  # ONNX Runtime takes nodes in any order
            self.nodes = [
                self.nodes[i] for i in np.random.default_rng(seed).permutation(len(self.nodes))
            ]
        graph = helper.make_graph(
            self.nodes, "random", inputs + self.switches, outputs, self.constants
        )
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        self.model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
        self.model.producer_name = self.pick(["", "pytorch"])
        self.truth = onnx.ModelProto.FromString(self.model.SerializeToString())
        _forget_shapes(self.truth.graph)
        self._annotate()

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def ints(self, low, high):
        """One number for each spatial axis; often the same for all."""
        count = 1 if self.chance(0.6) else self.rank
        return np.broadcast_to(self.rng.integers(low, high + 1, count), self.rank).copy()

    def fresh(self):
        self.count += 1
        return f"v{self.count}"

    def constant(self, data, dtype=np.int64):
        self.constants.append(numpy_helper.from_array(np.asarray(data, dtype), self.fresh()))
        return self.constants[-1].name

    def weights(self, *shape, mean=0.0, scale=0.5):
        return self.constant(mean + scale * self.rng.standard_normal(shape), self.dtype)

    def per_channel(self, x, **options):
        return self.weights(x.channels, *[1] * self.rank, **options)

    def add(self, op_type, *inputs, outputs=1, **attributes):
        names = [self.fresh() for _ in range(outputs)]
        plain = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in attributes.items()}
        self.nodes.append(helper.make_node(op_type, inputs, names, names[0] + op_type, **plain))
        return names[0] if outputs == 1 else names

    def zeros(self, shape):
        fill = numpy_helper.from_array(np.zeros(1, self.dtype))
        return self.add("ConstantOfShape", shape, value=fill)

    def info(self, name, dtype=None, shape=None):
        dtype = dtype or helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(name, dtype, shape or [None] * (self.rank + 2))

    def _inputs(self, dynamic):
        """Dynamic inputs call their axes by the same names, though their sizes may differ."""
        inputs, self.feeds = [], [{}, {}]
        batches = self.rng.integers(1, 3, (2 if dynamic else 1, 1))
        for i in range(self.pick([1, 1, 2])):
            if i == 0 or self.chance(0.6):
                sizes = self.rng.integers(4, [25, 13, 8][self.rank - 1], (len(batches), self.rank))
            channels = np.full_like(batches, self.pick([1, 2, 3, 4, 8, 16][: 8 - self.rank]))
            shapes = np.broadcast_to(np.hstack([batches, channels, sizes]), (2, self.rank + 2))
            dims = shapes[0].tolist()
            if dynamic:
                dims = [self.pick(["batch", -1]), dims[1], *["d", "h", "w"][-self.rank :]]
            inputs.append(self.info(f"x{i}", shape=dims))
            self.values.append(Value(f"x{i}", shapes))
            for feed, shape in zip(self.feeds, shapes, strict=True):
                x = self.rng.standard_normal(shape).astype(self.dtype)
                feed[f"x{i}"] = x.round() + 0 if self.chance(0.2) else x
        return inputs

    def _annotate(self):
        """Declare no shapes, those of the first run, wrong ones, or equal names for all."""
        style = self.pick(["none", "first run", "first run", "stale", "names"])
        for value in (
            self.values[len(self.feeds[0]) - len(self.switches) :] if style != "none" else ()
        ):
            shape = value.shapes[0].tolist()
            if style == "stale" and self.dynamic:
                shape[2:] = [2 * n for n in shape[2:]]
            if style == "names":
                shape[2:] = ["d", "h", "w"][-self.rank :]
            if value.name not in {v.name for v in self.model.graph.output} and self.chance(0.8):
                self.model.graph.value_info.append(self.info(value.name, shape=shape))
        declared = {v.name for v in (*self.model.graph.value_info, *self.model.graph.output)}
        for name in sorted(set(self.opaque_names) - declared):
            self.model.graph.value_info.append(self.info(name))

    def step(self):
        x = self.values[-1] if self.chance(0.75) else self.pick(self.values)
        steps = [self.convolution] * 4 + [self.pad, self.upsample, self.norm, self.activation] * 3
        steps += [self.pool, self.unpool, self.residual, self.concat] * 3 + [self.block] * 4
        steps += [self.bias, self.transposed_convolution, self.zero_channels] * 2
        steps += [self.depth_to_space, self.opaque, self.some_channels, self.excitation]
        steps += [self.branch, self.loop] if self.depth < 2 else []
        self.keep(self.pick(steps)(x))

    def keep(self, y):
        if y is not None and y.shapes.prod(1).max() <= _MOST_ELEMENTS:
            self.values.append(y)
        return y

    def block(self, x):
        """What real networks have between two convolutions."""
        first = self.transposed_convolution if self.chance(0.15) else self.convolution
        x = self.keep(first(x) if self.chance(0.4) else self.convolution(x, same=True))
        middle = [self.norm, self.activation, self.residual, self.pool, self.unpool, self.upsample]
        for step in (*middle, self.concat, self.norm, self.activation, self.residual, self.pad):
            if self.chance(0.33) and x.shapes.prod(1).max() <= _MOST_ELEMENTS:
                x = self.keep(step(x)) or x
        return self.convolution(x)

    def convolution(self, x, same=False, channels=None):
        kernel = np.minimum(self.pick([1, 3, 3]), x.sizes.min(0) - 1 | 1).clip(1)
        begins = ends = kernel // 2 * (same or self.chance(0.5))
        strides, dilations = self.ints(1, 1 if same or self.chance(0.8) else 2), self.ints(1, 1)
        if not same and self.chance(0.25):
            dilations, begins, ends = self.ints(1, 2), self.ints(0, 2), self.ints(0, 2)
            kernel = np.minimum(self.ints(1, 5), (x.sizes.min(0) - 1) // dilations + 1)
        channels = channels or self.pick([x.channels, x.channels, x.channels, 1, 2, 3, 4, 8, 16])
        groups = x.channels if channels == x.channels and self.chance(0.15) else 1
        scale = (x.channels // groups * kernel.prod()) ** -0.5
        operands = [self.weights(channels, x.channels // groups, *kernel, scale=scale)]
        operands += [self.weights(channels)] if self.chance(0.7) else []
        window = {"kernel_shape": kernel, "pads": np.r_[begins, ends], "strides": strides}
        y = self.add("Conv", x.name, *operands, group=groups, dilations=dilations, **window)
        y = x.resized(y, (x.sizes + begins + ends - (kernel - 1) * dilations - 1) // strides + 1)
        y.shapes[:, 1] = channels
        return y._replace(rounded=True)

    def transposed_convolution(self, x):
        usual = self.pick([(2, 2, 0, 0, 0), (4, 2, 1, 1, 0), (3, 2, 1, 1, 1)])
        kernel, strides, begins, ends, extra = (self.ints(n, n) for n in usual)
        if self.chance(0.4):
            kernel, strides = self.ints(1, 5), self.ints(1, 3)
            begins, ends = (np.minimum(self.ints(0, 2), (kernel - 1) // 2) for _ in range(2))
            extra = np.minimum(self.ints(0, 2), strides - 1)
        channels = self.pick([x.channels, x.channels, 1, 3, 8])
        operands = [self.weights(x.channels, channels, *kernel, scale=0.2)]
        operands += [self.weights(channels)] if self.chance(0.7) else []
        window = {"strides": strides, "pads": np.r_[begins, ends], "output_padding": extra}
        y = self.add("ConvTranspose", x.name, *operands, **window)
        y = x.resized(y, (x.sizes - 1) * strides + kernel - begins - ends + extra)
        y.shapes[:, 1] = channels
        return y._replace(rounded=True)

    def zero_channels(self, x):
        """As ENet widens its skip path, by a Pad or a Concat. A Pad may also add nothing."""
        count, shapes = self.pick([0, 1, 4, x.channels]), x.shapes.copy()
        if count == x.channels:
            zeros = self.zeros(self.add("Shape", x.name))
            y = self.add("Concat", x.name, zeros, axis=1)
        else:
            pads = [0] * (self.rank + 3) + [count] + [0] * self.rank
            y = self.add("Pad", x.name, self.constant(pads))
        shapes[:, 1] += count
        return Value(y, shapes, x.rounded)

    def depth_to_space(self, x):
        if self.rank != 2 or x.channels % 4:
            return None
        y = self.add("DepthToSpace", x.name, blocksize=2, mode=self.pick(["DCR", "CRD"]))
        return Value(y, x.shapes * [1, 1, 2, 2] // [1, 4, 1, 1], x.rounded)

    def some_channels(self, x):
        begin, end = sorted(self.rng.choice(x.channels + 1, 2, replace=False))
        y = self.add("Slice", x.name, *(self.constant([n]) for n in (begin, end, 1)))
        shapes = x.shapes.copy()
        shapes[:, 1] = end - begin
        return Value(y, shapes, x.rounded)

    def excitation(self, x):
        gate = self.add("Sigmoid", self.add("GlobalAveragePool", x.name))
        return Value(self.add("Mul", x.name, gate), x.shapes, True)

    def opaque(self, x):
        """An operator that we have no rule for. Only its declared type is known."""
        self.opaque_names.append(self.add("Gelu", x.name, domain="com.microsoft"))
        return Value(self.opaque_names[-1], x.shapes, True)

    def bias(self, x):
        operands = [x.name, self.per_channel(x)][:: self.pick([1, -1])]
        return Value(self.add(self.pick(["Add", "Mul", "Sub"]), *operands), x.shapes, True)

    def activation(self, x):
        kind = self.pick(ACTIVATIONS)
        if gate := {"SiLU": "Sigmoid", "HardSwish": "HardSigmoid"}.get(kind):
            y = self.add("Mul", x.name, self.add(gate, x.name))
        elif kind == "PRelu":
            y = self.add(kind, x.name, self.per_channel(x) if self.chance(0.7) else self.weights(1))
        else:
            alpha = {"alpha": self.pick([0.2, 1.0, -0.5])} if kind in ("LeakyRelu", "Elu") else {}
            y = self.add(kind, x.name, **alpha)
        return Value(y, x.shapes, x.rounded or kind != "Relu")

    def norm(self, x):
        """The large epsilon keeps a nearly constant plane from magnifying rounding errors."""
        kind, n = self.pick(["batch", "instance", "group"]), x.channels
        groups = self.pick([g for g in (1, 2, 4, n) if n % g == 0])
        affine = self.weights(n, mean=1), self.weights(n)
        # In a batch, the CUDA provider's own instance norm makes NaN of a plane of one element.
        if kind == "batch" or (x.sizes.prod(1) == 1).any():
            moments = self.weights(n), self.constant(self.rng.uniform(0.5, 2, n), self.dtype)
            y = self.add("BatchNormalization", x.name, *affine, *moments)
        elif kind == "instance":
            y = self.add("InstanceNormalization", x.name, *affine, epsilon=0.05)
        elif self.opset >= 21 and self.chance(0.5):
            y = self.add("GroupNormalization", x.name, *affine, num_groups=groups, epsilon=0.05)
        else:
            grouped = self.add("Reshape", x.name, self.constant([0, groups, -1]))
            unit = (self.constant([fill] * groups, self.dtype) for fill in (1, 0))
            y = self.add("InstanceNormalization", grouped, *unit, epsilon=0.05)
            y = self.add("Reshape", y, self.add("Shape", x.name))
            y = self.add("Add", self.add("Mul", y, self.per_channel(x)), self.per_channel(x))
        return Value(y, x.shapes, True)

    def residual(self, x):
        others = [v for v in self.values if ((v.shapes == x.shapes) | (v.shapes == 1)).all()]
        operands = [x.name, self.pick([*others, x][: max(len(others) - 1, 1)]).name]
        return Value(self.add("Add", *operands[:: self.pick([1, -1])]), x.shapes, True)

    def concat(self, x):
        others = [v for v in self.values if (v.sizes == x.sizes).all()] or [x]
        parts = [x, *(self.pick(others) for _ in range(self.pick([1, 1, 1, 2, 3, 9])))]
        parts = parts[:: self.pick([1, -1])]
        shapes = x.shapes.copy()
        shapes[:, 1] = sum(part.channels for part in parts)
        y = self.add("Concat", *(part.name for part in parts), axis=1)
        return Value(y, shapes, any(part.rounded for part in parts))

    def pad(self, x):
        mode = self.pick(["reflect", "reflect", "edge", "wrap" if self.opset >= 19 else "edge"])
        begins, ends = (np.minimum(self.ints(0, 3), x.sizes.min(0) - 1) for _ in range(2))
        if self.chance(0.6):
            ends = begins
        y = self.add("Pad", x.name, self.constant([0, 0, *begins, 0, 0, *ends]), mode=mode)
        return x.resized(y, x.sizes + begins + ends)

    def upsample(self, x):
        factors = self.ints(1, 3) if self.chance(0.3) else self.ints(2, 2)
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        modes = modes if self.chance(0.7) else {}
        if self.rank > 1 and self.chance(0.25):
            coordinates = self.pick(["half_pixel", "pytorch_half_pixel", "align_corners"])
            modes = {"mode": "linear", "coordinate_transformation_mode": coordinates}
            x = x._replace(rounded=True)
        empty, sizes = self.constant([], np.float32), x.sizes * factors
        if self.chance(0.6):
            operands = [self.constant([1, 1, *factors], np.float32)]
        elif (sizes == sizes[0]).all() and self.chance(0.5):
            batch = self.add("Slice", self.add("Shape", x.name), *map(self.constant, [[0], [2]]))
            operands = [empty, self.add("Concat", batch, self.constant(sizes[0]), axis=0)]
        else:
            grown = self.add("Mul", self.add("Shape", x.name), self.constant([1, 1, *factors]))
            operands = [empty, grown]
        return x.resized(self.add("Resize", x.name, empty, *operands, **modes), sizes)

    def pool(self, x):
        kernel = np.minimum(self.ints(2, 3), x.sizes.min(0))
        strides = kernel if self.chance(0.6) else self.ints(1, 2)
        pads = kernel // 2 * self.chance(0.3)
        window = {"kernel_shape": kernel, "strides": strides, "pads": np.tile(pads, 2)}
        sizes = (x.sizes + 2 * pads - kernel) // strides + 1
        if self.chance(0.08):
            return x.resized(self.add("GlobalMaxPool", x.name), np.ones_like(sizes))
        if self.chance(0.35):
            return x.resized(self.add("MaxPool", x.name, **window), sizes)
        source = x.name
        if x.rounded:
            noise = {"low": 1 - self.jitter, "high": 1 + self.jitter}
            factor = self.add("RandomUniformLike", source, **noise) if self.jitter else None
            source = self.add("Mul", source, factor) if factor else source
            self.count += 0 if self.jitter else 2  # so that both models have the same names
        y, indices = self.add("MaxPool", source, outputs=2, **window)
        self.pools.append((x, x.resized(y, sizes), indices, window))
        if self.depth == 0 and self.chance(0.2):
            self.integers.append(indices)
        return self.pools[-1][1]

    def unpool(self, x):
        """Unpool `x` if an earlier pool fits it, and else make the whole pair."""
        fitting = [pool for pool in self.pools if (pool[1].shapes == x.shapes).all()]
        if not fitting:
            count, x = len(self.pools), self.keep(self.pool(x))
            if len(self.pools) == count:
                return x
            fitting = self.pools[-1:]
            if self.chance(0.6):
                x = self.keep(self.convolution(x, same=True, channels=x.channels))
        source, _, indices, window = self.pick(fitting)
        # The output may take the shape of another value, whose axes merely have the same names.
        larger = [v for v in self.values if (v.shapes >= source.shapes).all()]
        larger = [v for v in larger if (v.shapes[:, :2] == source.shapes[:, :2]).all()]
        like = self.pick(larger) if larger and self.chance(0.3) else source
        shape = self.add("Shape", like.name)
        overlaps = (window["strides"] < window["kernel_shape"]).any()
        if overlaps:  # which of two writes to one place stays is open, so both write one value
            x = next(pool[1] for pool in self.pools if pool[2] == indices)
        if self.chance(0.5) and not window["pads"].any():
            y = self.add("MaxUnpool", x.name, indices, shape, **window)
        else:
            y = self._scatter(x, source, indices, shape)
        return Value(y, like.shapes, x.rounded)

    def _scatter(self, x, source, indices, shape):
        """PyTorch's form: indices within planes, their offsets added back, and a flat scatter."""
        ones, flat = [1] * self.rank, self.constant([-1])
        _, positions = self.add("MaxPool", source.name, outputs=2, kernel_shape=ones)
        bounds = map(self.constant, ([0] * self.rank, ones, range(2, self.rank + 2)))
        planar = self.add("Sub", indices, self.add("Slice", positions, *bounds))
        outer, inner = (
            self.add("Slice", shape, self.constant([a]), self.constant([b]))
            for a, b in ((0, 2), (2, 9))
        )
        planes, step = (self.add("ReduceProd", part, keepdims=0) for part in (outer, inner))
        numbers = self.add("Range", self.constant(0), planes, self.constant(1))
        grid = self.add("Reshape", numbers, self.add("Concat", outer, self.constant(ones), axis=0))
        whole = self.add("Add", planar, self.add("Mul", grid, step))
        zeros = self.add("Reshape", self.zeros(shape), flat)
        column = self.add("Reshape", whole, self.constant([-1, 1]))
        y = self.add("ScatterND", zeros, column, self.add("Reshape", x.name, flat))
        return self.add("Reshape", y, shape)

    def _subgraph(self, start, steps, inputs=(), extra_outputs=()):
        """Return a graph, and its result, that applies `steps` to `start`. It sees outer values."""
        outer = self.nodes, self.values, self.pools
        self.nodes, self.values, self.pools = [], list(self.values), list(self.pools)
        self.depth += 1
        y = start
        for step in steps:
            y = step(y) or y
        outputs = [
            self.info(self.add("Identity", name), TensorProto.BOOL) for name in extra_outputs
        ]
        for output in outputs:
            output.type.tensor_type.shape.ClearField("dim")
        outputs.append(self.info(self.add("Identity", y.name)))
        graph = helper.make_graph(self.nodes, self.fresh(), inputs, outputs)
        self.depth -= 1
        self.nodes, self.values, self.pools = outer
        return graph, y

    def branch(self, x):
        """The two runs may take different branches, whose results differ in size."""
        steps = [self.pad, self.upsample, self.pool, self.unpool, self.activation]
        taken = [self._subgraph(x, [self.pick(steps), self.pick(steps)]) for _ in range(2)]
        condition = self._switch(np.bool_, self.rng.integers(0, 2, 2))
        chosen = [taken[0 if feed[condition] else 1][1] for feed in self.feeds]
        y = self.add("If", condition, then_branch=taken[0][0], else_branch=taken[1][0])
        return Value(y, np.stack([v.shapes[run] for run, v in enumerate(chosen)]), True)

    def loop(self, x):
        """The body declares its input with the first iteration's shape, though it may grow."""
        grows, trips = self.chance(0.6), self.rng.integers(1, 4, 2)
        names = [self.fresh() for _ in range(3)]
        inputs = [
            helper.make_tensor_value_info(names[0], TensorProto.INT64, []),
            helper.make_tensor_value_info(names[1], TensorProto.BOOL, []),
            self.info(names[2], shape=x.shapes[0].tolist()),
        ]
        steps = [self.pick([self.pad, self.pad, self.upsample])] if grows else [self.activation]
        body, y = self._subgraph(x._replace(name=names[2]), steps, inputs, names[1:2])
        sizes = x.sizes.copy()
        for run, count in enumerate(trips):
            for _ in range(count):
                is_pad = steps == [self.pad]
                before, after = x.sizes[run], y.sizes[run]
                sizes[run] = sizes[run] + after - before if is_pad else sizes[run] * after // before
        constant_size = any(n.op_type == "Concat" for n in body.node)
        if constant_size or sizes.prod(1).max() * x.channels > _MOST_ELEMENTS:
            return None
        result = self.add("Loop", self._switch(np.int64, trips), "", x.name, body=body)
        return x.resized(result, sizes)._replace(rounded=True)

    def _switch(self, dtype, values):
        """Return a new scalar input, which has one of `values` in each run."""
        name = self.fresh()
        for feed, value in zip(self.feeds, values, strict=True):
            feed[name] = np.array(value, dtype)
        onnx_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.switches.append(helper.make_tensor_value_info(name, onnx_type, []))
        return name


def _forget_shapes(graph):
    """Take the sizes and names off every declared axis, so that a runtime can assume nothing."""
    for value in graph.input:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _forget_shapes(attribute.g)
