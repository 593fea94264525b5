"""Cases of the fused operators, and what they must give: PyTorch's own functions, in float64."""

import math
import random
import re
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

import reference
from case import DTYPES, assert_same
from unpool import native

OPS = (
    "FusedMaxPool",
    "FusedRemap",
    "FusedUnpool",
    "NormCoefficients",
    "ChannelMeans",
    "GateCoefficients",
)
# By the number in the attribute. The second argument is the slope.
_ACTIVATIONS = (
    lambda x, _: x,
    lambda x, _: functional.relu(x),
    lambda x, slope: torch.where(x < 0, x * slope, x),
    lambda x, alpha: torch.where(x < 0, alpha * functional.elu(x), x),
    lambda x, _: functional.silu(x),
    lambda x, _: torch.tanh(x),
    lambda x, _: torch.sigmoid(x),
    lambda x, cap: torch.where(x < 0, 0, torch.minimum(x, cap)),
    lambda x, slope: functional.hardsigmoid(6 * slope * x),
    lambda x, slope: x * functional.hardsigmoid(6 * slope * x),
    lambda x, _: functional.gelu(x),
)
_WINDOW = ("spatial_rank", "kernel_shape", "strides", "pads")


def _channels(x, count):
    """The first `count` channels, with zeros for those that `x` lacks."""
    return np.pad(x[:, :count], [(0, 0), (0, max(count - x.shape[1], 0))] + [(0, 0)] * (x.ndim - 2))


def _stage(x, coefficients, activation, residual=None):
    rows = np.array([[[1.0], [-0.0], [1.0]]]) if coefficients is None else coefficients
    scale, shift, slope = (
        row.astype(np.float64).reshape(*row.shape, *[1] * (x.ndim - 2))
        for row in rows.swapaxes(0, 1)
    )
    x = x.astype(np.float64) * scale + shift
    if residual is not None:
        x = x + _channels(residual, x.shape[1])
    return _ACTIVATIONS[activation or 0](torch.from_numpy(x), torch.from_numpy(slope)).numpy()


def _cropped(x, pads):
    rank = x.ndim - 2
    pads = pads or [0] * 2 * rank
    return x[(..., *(slice(pads[i], x.shape[2 + i] - pads[rank + i]) for i in range(rank)))]


def _depth_to_space(x, blocks):
    rank, size = len(blocks), x.shape[2:]
    split = x.reshape(len(x), *blocks, x.shape[1] // math.prod(blocks), *size)
    order = [0, rank + 1, *(a for i in range(rank) for a in (rank + 2 + i, 1 + i))]
    return split.transpose(order).reshape(len(x), split.shape[rank + 1], *np.multiply(size, blocks))


def _linear(x, size, coordinates):
    """ONNX's modes 1 and 3 are not among PyTorch's, so they are sampled axis by axis."""
    x = torch.from_numpy(x)
    if coordinates in (0, 2):
        mode = ("linear", "bilinear", "trilinear")[len(size) - 1]
        return functional.interpolate(x, size, mode=mode, align_corners=coordinates == 2).numpy()
    for axis, out in enumerate(size, 2):
        n, shift = x.shape[axis], 0.5 * (coordinates == 1 and out > 1)
        places = (np.arange(out) + shift) * n / out - shift
        weights = np.stack([np.interp(places, np.arange(n), row) for row in np.eye(n)])
        x = (x.movedim(axis, -1) @ torch.from_numpy(weights)).movedim(-1, axis)
    return x.numpy()


def _picked(attributes, *names):
    return {name: attributes[name] for name in ("spatial_rank", *names) if name in attributes}


def _expected(op, attributes, given, stored=None):
    """The outputs for channels-first inputs, by port name. Here `codes` holds plain indices.

    A norm is that of the intermediate tensor as it was rounded and `stored`, if it was.
    """
    get, x = attributes.get, given["x"]
    if op in ("ChannelMeans", "GateCoefficients"):
        planes = _stage(x[:, : get("channels")], given.get("coefficients"), get("activation"))
        return {"means": planes.mean(tuple(range(2, x.ndim)), keepdims=True)}
    size = [given["size"]] if "size" in given else []
    if get("resample") == 1:
        names = "output_size", "scales", "ratios", "exact"
        (x,) = reference.run("NearestUpsample", _picked(attributes, *names), [x, *size])
    elif get("resample") == 2:
        x = _cropped(_depth_to_space(x, attributes["blocks"]), get("crops"))
        x = x[(..., *map(slice, size[0] if size else get("output_size", x.shape[2:])))]
    names = [name for name in ("x", "skip", *(f"extra{i}" for i in range(7))) if name in given]
    firsts = zip(names, get("first_channels", [0] * len(names)), strict=True)
    parts = {name: (x if name == "x" else given[name])[:, first:] for name, first in firsts}
    residuals = {
        name: _cropped(given[name], get("residual_pads")) for name in given if "residual" in name
    }
    x = _stage(
        parts["x"][:, : get("channels")],
        given.get("coefficients"),
        get("activation"),
        residuals.get("residual"),
    )
    if op == "FusedUnpool":
        unpool = _picked(attributes, "output_size")
        (x,) = reference.run("IndexedUnpool", unpool, [x, given["codes"][:, : x.shape[1]], *size])
    if get("resample") == 3:
        scaled = get("output_size") or np.multiply(x.shape[2:], get("scales", 1))
        x = _linear(x, [int(n) for n in (size[0] if size else scaled)], get("coordinates"))
    if "skip" in given:
        skip = parts["skip"][:, : get("skip_channels")]
        pair = [x, _stage(skip, given.get("skip_coefficients"), get("skip_activation"))]
        x = np.concatenate(pair[::-1] if get("skip_first") else pair, 1)
    for i, count in enumerate(get("extra_channels", []), 1):
        extra, activation = parts[f"extra{i}"][:, :count], get("extra_activations")[i - 1]
        x = np.concatenate([x, _stage(extra, given.get(f"extra{i}_coefficients"), activation)], 1)
    y = x
    if op == "FusedRemap" and "epsilon" in attributes:
        y, _ = _normalised(x if stored is None else stored.astype(np.float64), attributes, None)
    y = _stage(
        y, given.get("post_coefficients"), get("post_activation"), residuals.get("post_residual")
    )
    if op == "NormCoefficients":
        return {"y": y}
    (y,) = reference.run("BorderPad", _picked(attributes, "pads", "mode"), [y])
    count = get("output_channels", y.shape[1])
    return {"y": _channels(y, count), "intermediate": _channels(x, count)}


def _normalised(y, attributes, affine):
    rows = np.array([[[1.0], [0.0], [1.0]]]) if affine is None else affine.astype(np.float64)
    rows = np.broadcast_to(rows, (1, 3, y.shape[1]))[0].copy()
    weight, bias = torch.from_numpy(rows[:2])
    groups, (epsilon,) = attributes["groups"], attributes["epsilon"]
    return torch.group_norm(torch.from_numpy(y), groups, weight, bias, epsilon).numpy(), rows[2]


def _largest_scale(x, attributes):
    """By this much a norm magnifies what was rounded before it."""
    groups, (epsilon,) = attributes["groups"], attributes["epsilon"]
    variances = x.reshape(len(x) * groups, math.prod(x.shape[1:]) // groups).var(1)
    return (variances.min(initial=np.inf) + epsilon) ** -0.5


@dataclass(frozen=True)
class FusedCase:
    """`shapes` gives each input's channels-first shape, or for `size` its values."""

    op: str
    attributes: dict
    shapes: dict
    type: str = "f32"
    seed: int = 0
    mean: float = 0.0  # of x, whose deviation is 1
    is_nchw = False  # A plugin's storage formats do not apply.

    @property
    def id(self):
        layout = "nhwc" if self.attributes.get("inner_axes") else "nchw"
        shape = "x".join(map(str, self.shapes["x"]))
        return "-".join([self.op, shape, self.type, layout, *list(self.shapes)[1:], str(self.seed)])

    @property
    def dtype(self):
        return np.dtype(DTYPES[self.type])

    @property
    def inputs(self):
        """By position, with None for an absent one."""
        given, ports = self._channels_first_inputs(), native.table()[self.op].inputs
        for port in ports:
            if port.name == "codes":
                codes = self._stored(given["packed"])
                given["codes"] = reference.pack_codes(codes, self.attributes, np.int64)
            elif port.name in given and port.role is native.Role.VALUES:
                given[port.name] = self._stored(given[port.name])
        last = max(i for i, port in enumerate(ports) if port.name in given)
        return [given.get(port.name) for port in ports[: last + 1]]

    def check(self, run):
        """Assert that a back end gives the expected outputs."""
        self.check_outputs(run(self.op, self.attributes, self.inputs))

    def check_outputs(self, outputs):
        given, attributes = self._channels_first_inputs(), self.attributes
        if self.op == "FusedMaxPool":  # Its coefficients leave one right value for each element.
            x = _stage(given["x"], given["coefficients"], attributes["activation"])
            x = self._stored(x.astype(np.float32).astype(self.dtype))
            return assert_same(self.op, outputs, reference.run("IndexedMaxPool", attributes, [x]))
        names = [port.name for port in native.table()[self.op].outputs]
        assert len(outputs) == 1 + any(attributes.get(f"return_{name}") for name in names)
        actual = dict(zip(names, outputs, strict=False))
        stored = self._channels_first(actual["intermediate"]) if "intermediate" in actual else None
        expected = _expected(self.op, attributes, given, stored)
        # One rounding to the type, and a few in float32 of terms about as large as x.
        slack = 1e-5 + 1e-6 * abs(self.mean)
        if attributes.get("resample") == 3:  # Positions are in float32, as in PyTorch.
            slack += 3e-6 * max(given["x"].shape[2:])
        if self.op == "FusedRemap" and "epsilon" in attributes:
            used = attributes["channels"] + attributes.get("skip_channels", 0)
            slack *= 1 + _largest_scale(expected["intermediate"][:, :used], attributes)
        if "gate" in actual:
            means = expected["means"].reshape(len(given["x"]), attributes["channels"])
            wanted = np.zeros((len(means), 3, means.shape[1])) + given.get(
                "affine", [[1], [0], [1]]
            )
            wanted[:, 0] *= means
            # The GPU's float16 kernels use a quick exponential.
            return np.testing.assert_allclose(actual["gate"], wanted, 1e-4, slack)
        for name in actual.keys() - {"norm"}:
            turned = name == "y" and attributes.get("transpose", 0)
            wanted = self._stored(expected[name], turned)
            assert (actual[name].dtype, actual[name].shape) == (self.dtype, wanted.shape)
            np.testing.assert_allclose(actual[name], wanted, np.finfo(self.dtype).eps, slack)
        if "norm" in actual:
            y = self._channels_first(actual["y"]) if "y" in actual else expected["y"]
            wanted, slope = _normalised(y.astype(np.float64), attributes, given.get("affine"))
            # Where the deviation is almost nothing, the scale magnifies the rounding of y.
            slack *= 1 + np.abs(actual["norm"][:, 0]).max(initial=0)
            if attributes.get("include_stage"):
                y = given["x"][:, attributes.get("first_channels", [0])[0] :][:, : y.shape[1]]
            np.testing.assert_allclose(_stage(y, actual["norm"], 0), wanted, 1e-5, slack)
            assert (actual["norm"][:, 2] == slope).all()

    def _stored(self, x, turned=False):
        if bool(self.attributes.get("inner_axes")) != bool(turned):
            return np.ascontiguousarray(np.moveaxis(x, 1, -1))
        if (block := self.attributes.get("channel_block", 1)) > 1:
            blocks = x.reshape(len(x), x.shape[1] // block, block, math.prod(x.shape[2:]))
            return blocks.swapaxes(2, 3).reshape(x.shape)
        return np.ascontiguousarray(x)

    def _channels_first(self, stored):
        if self.attributes.get("inner_axes"):
            return np.moveaxis(stored, -1, 1)
        result = np.empty(stored.size, stored.dtype)
        result[self._stored(np.arange(stored.size).reshape(stored.shape)).ravel()] = stored.ravel()
        return result.reshape(stored.shape)

    def _channels_first_inputs(self):
        rng, given = np.random.default_rng(self.seed), {}
        for name, shape in self.shapes.items():
            if name == "size":
                given[name] = np.array(shape, np.int64)
            elif name == "codes":  # its shape is that of the pool's input
                pool = _picked(self.attributes, "kernel_shape", "strides")
                pool |= {"pads": self.attributes["window_pads"], "return_indices": 1}
                _, given[name] = reference.run("IndexedMaxPool", pool, [rng.random(shape)])
                planes = given[name].reshape(-1, *given[name].shape[2:])
                given["packed"] = reference.encode(planes, pool, shape[2:]).reshape(
                    given[name].shape
                )
            elif name.endswith(("coefficients", "affine")):
                given[name] = rng.choice([-2, -1, -0.5, 0.25, 0.5, 1], shape).astype(np.float32)
                if name == "post_coefficients" and self.attributes.get("post_activation") == 7:
                    # A negative cap would jump at 0, where rounding in the first stage decides.
                    given[name][:, 2] = abs(given[name][:, 2])
            else:
                values = rng.standard_normal(shape) + (self.mean if name == "x" else 0)
                given[name] = values.astype(self.dtype)
        return given


def random_case(op, seed, shape=None, block=1):
    """Any valid case of an operator. `shape` is [N, used channels, spatial...] of x.

    With a `block`, the channels are stored in blocks of that many, which only the CPU takes.
    """
    rng = random.Random(f"{op} {seed}")
    if shape is None:
        longest = rng.choice([[200], [12, 30], [4, 6, 9]])
        channels = rng.choice([1, 3, 4, 8, 8, 13, 16, 24, 40, 136, 264])
        shape = (rng.choice([1, 2, 3]), channels, *(rng.randint(1, n) for n in longest))
    batch, channels, *size = shape
    channels = -(-channels // block) * block
    rank = len(size)
    attributes, shapes = (
        {"spatial_rank": rank, "inner_axes": int(rng.random() < 0.65)},
        {"x": shape},
    )

    def chance(p=0.4):
        return rng.random() < p

    def each(choose, sizes=size):
        return [choose(n) for n in sizes]

    def stage(prefix, count, activations=_ACTIVATIONS):
        if chance(0.7) or op == "FusedMaxPool":
            shapes[f"{prefix}coefficients"] = (rng.choice([1, batch]), 3, count)
        attributes[f"{prefix}activation"] = rng.randrange(len(activations))

    def whole(count, step=block):
        return -(-count // step) * step

    def stored(count):
        return whole(count, 8) if chance() else count

    def finished():
        if block > 1:
            attributes.update(channel_block=block, inner_axes=0)
            attributes.pop("transpose", None)
            for name in attributes.keys() & {"output_channels"}:
                attributes[name] = whole(attributes[name])
            for name in shapes.keys() & {"residual", "post_residual"}:
                shapes[name] = (batch, whole(shapes[name][1]), *shapes[name][2:])
        return FusedCase(op, attributes, shapes, rng.choice(["f32", "f16", "f16"]), seed)

    if op.endswith(("Pool", "Unpool")):
        kernel = each(lambda n: rng.randint(1, min(n, 3 if chance(0.9) else 6)))
        attributes |= {
            "kernel_shape": kernel,
            "strides": each(lambda k: rng.choice([k, 2, 1 if rank < 3 and k < 5 else 3]), kernel),
        }
        window = attributes | {"pads": each(lambda k: rng.randint(0, k // 2), kernel) * 2}
    if op == "FusedMaxPool":
        attributes |= window | {
            "return_indices": (flag := int(chance(0.7))),
            "compact": flag * chance(),
        }
        stage("", channels, _ACTIVATIONS[:3])
        return finished()

    attributes["channels"], width = channels, stored(channels)
    shapes["x"], moved = (batch, width, *size), size
    if op in ("ChannelMeans", "GateCoefficients"):
        stage("", channels)
        if op == "GateCoefficients" and chance(0.7):
            shapes["affine"] = (1, 3, channels)
        if op == "GateCoefficients" and chance(0.6):
            shapes["x"] = (batch, width, *[1] * rank)
        return finished()
    if op == "FusedUnpool":
        attributes["window_pads"] = window["pads"]
        shapes |= {"x": (batch, width, *reference.pooled_size(window, size)), "codes": shapes["x"]}
    elif chance(0.4 if op == "FusedRemap" else 0.3):
        attributes |= {"resample": 1, "exact": int(chance())}
        if op == "FusedRemap" and chance(0.6):
            attributes |= {"resample": 3, "coordinates": rng.randrange(4 if max(size) < 999 else 1)}
        moved = each(lambda n: 2 * n if chance(0.6) else rng.randint(1, 2 * n))
        if moved == each(lambda n: 2 * n):
            attributes["scales"] = [2] * rank
    elif chance(0.3):
        blocks = each(lambda _: rng.randint(1, 3 if rank < 3 else 2))
        crops = each(
            lambda b: rng.randint(0, (b - 1) // 2 + (b == 2 and min(size) > 1)), blocks * 2
        )
        attributes |= {"resample": 2, "blocks": blocks, "crops": crops}
        shapes["x"] = (batch, width * math.prod(blocks), *size)
        moved = [n * blocks[i] - crops[i] - crops[rank + i] for i, n in enumerate(size)]
        if chance(0.3):
            del attributes["crops"]
    if op == "FusedUnpool" or (
        "resample" in attributes and not attributes.keys() & {"scales", "crops"}
    ):
        (shapes if chance() else attributes).update({"size": moved})
        if "size" in attributes:
            attributes["output_size"] = attributes.pop("size")
    stage("", channels)
    total = channels
    if chance(0.3):
        count = whole(rng.choice([3, 8, 16]))
        attributes |= {"skip_channels": count, "skip_first": int(chance())}
        shapes["skip"], total = (batch, stored(count), *moved), channels + count
        stage("skip_", count)
        for i in range(1, rng.choice([1, 1, 2, 3, 7]) if op == "FusedRemap" else 1):
            count = whole(rng.choice([8, 8, 16, 136] if total % 8 == 0 else [1, 5, 8]))
            shapes[f"extra{i}"], total = (batch, stored(count), *moved), total + count
            stage(f"extra{i}_", count)
            attributes.setdefault("extra_channels", []).append(count)
            activation = attributes.pop(f"extra{i}_activation")
            attributes.setdefault("extra_activations", []).append(activation)
    if op != "FusedUnpool" and chance(0.2):
        for name in [name for name in shapes if re.fullmatch(r"x|skip|extra\d", name)]:
            first = whole(rng.choice([0, 3, 8, 8, 16]))
            attributes.setdefault("first_channels", []).append(first)
            phases = math.prod(attributes.get("blocks", [])) if name == "x" else 1
            shapes[name] = (batch, shapes[name][1] + first * phases, *shapes[name][2:])
    is_linear = attributes.get("resample") == 3
    if chance():
        border = attributes["residual_pads"] = (
            each(lambda _: rng.randint(0, 1), size * 2) if chance() else [0] * 2 * rank
        )
        early = "skip" not in shapes and op != "FusedUnpool" and not is_linear and chance()
        padded = (n + border[i] + border[rank + i] for i, n in enumerate(moved))
        count = stored(total) if chance(0.7) else rng.choice([1, 8, total // 2 + 1])
        shapes["residual" if early else "post_residual"] = (batch, count, *padded)
    if chance():
        stage("post_", total)
    can_normalise = op == "FusedRemap" and not is_linear and "extra1" not in shapes
    if op == "NormCoefficients" or (can_normalise and chance()):
        groups = rng.choice([g for g in (1, 2, 4, total, total) if total % g == 0])
        attributes |= {"groups": groups, "epsilon": [1e-3]}
    if op == "FusedRemap" and "groups" in attributes and chance(0.8):
        attributes["activation"] = 0
    if op == "NormCoefficients":
        attributes["return_y"] = int(chance())
        if chance(0.7):
            shapes["affine"] = (1, 3, total)
        if shapes.keys() <= {"x", "coefficients", "affine"} and "resample" not in attributes:
            attributes |= {"include_stage": 1, "activation": 0, "post_activation": 0, "return_y": 0}
        return finished()
    if chance(0.6):
        attributes |= {
            "mode": rng.randrange(4),
            "pads": each(lambda n: rng.randint(0, min(n - 1, 3)), moved * 2),
        }
    if chance(0.3):
        attributes["output_channels"] = whole(total, rng.choice([4, 8, 32]))
    attributes |= {"transpose": int(chance(0.2)), "return_intermediate": int(chance(0.3))}
    if "groups" in attributes and attributes["return_intermediate"]:
        attributes.pop("output_channels", None)
    return finished()


def _norm(shape, groups, inner_axes, type, mean):
    attributes = {"spatial_rank": len(shape) - 2, "inner_axes": inner_axes, "channels": shape[1]}
    attributes |= {"groups": groups, "epsilon": [1e-5]}
    return FusedCase("NormCoefficients", attributes, {"x": shape}, type, groups, mean)


def normalised_pass(shape, groups, type, mean, residual=None, **more):
    """A stage before the norm, and a stage and a pad after it. Channels last, unless told."""
    rank, rows = len(shape) - 2, (1, 3, shape[1])
    attributes = _norm(shape, groups, 1, type, mean).attributes
    attributes |= {"post_activation": 2, "pads": [1] * 2 * rank, **more}
    shapes = {"x": shape, "coefficients": rows, "post_coefficients": rows}
    if residual:
        shapes[residual] = shape
    return FusedCase("FusedRemap", attributes, shapes, type, groups, mean)


def _table():
    large = [
        (2, 64, 24, 30),
        (1, 8, 150, 161),
        (3, 20, 7001),
        (1, 16, 9, 20, 22),
        (0, 8, 4, 4),
        (2, 3, 410, 701),
    ]
    for op in OPS:
        yield from (random_case(op, seed) for seed in range(12))
        yield from (random_case(op, seed, shape) for seed, shape in enumerate(large, 12))
    for inner_axes in 0, 1:  # a mean far above the deviation; one group that is the whole tensor
        yield _norm((2, 16, 60, 70), 16, inner_axes, "f32", 1e4)
        yield _norm((1, 32, 130, 140), 1, inner_axes, "f32", -3e3)
        yield _norm((1, 16, 20, 30, 40), 4, inner_axes, "f16", 200)
    yield from (random_case("FusedRemap", seed) for seed in range(20, 50))
    # On a GPU these are shared out in each of the ways that a norm of one launch has.
    yield normalised_pass((2, 64, 6, 7), 64, "f32", 1e4)
    yield normalised_pass((1, 256, 64, 64), 256, "f16", 200, "post_residual")
    yield normalised_pass((3, 128, 30, 33), 32, "f16", 0, "residual", return_intermediate=1)
    yield normalised_pass((1, 96, 130, 140), 1, "f32", -3e3)
    yield normalised_pass((1, 32, 20, 50, 60), 32, "f16", 0, mode=1)
    for seed, shape in enumerate([(4, 44, 90, 100), (2, 19, 5, 40, 50)]):  # bands of several rows
        rank, rows = len(shape) - 2, (1, 3, shape[1])
        resize = {"spatial_rank": rank, "channels": shape[1], "resample": 3, "scales": [3] * rank}
        resize |= {"coordinates": 2 * seed, "activation": 2, "inner_axes": seed, "transpose": seed}
        yield FusedCase("FusedRemap", resize, {"x": shape, "coefficients": rows}, "f16", seed)
    # Channels first, a block holds a whole plane.
    yield normalised_pass((2, 70, 64, 64), 70, "f16", 200, "post_residual", inner_axes=0)
    yield normalised_pass((3, 150, 30, 34), 150, "f32", 1e4, "residual", inner_axes=0)
    yield normalised_pass((2, 19, 4, 6, 9), 19, "f16", 0, inner_axes=0, mode=2)


FUSED_CASES = list(_table())
BLOCKED_CASES = [
    random_case(op, seed, block=block)
    for op in ("FusedRemap", "NormCoefficients")
    for block in (8, 16)
    for seed in range(block * 10, block * 10 + 20)
]
