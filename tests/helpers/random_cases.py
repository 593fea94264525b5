"""A Hypothesis strategy that draws valid cases of any operator."""

import math

from hypothesis import assume
from hypothesis import strategies as st

import reference
from case import FILLS, LAYOUTS, Case
from cases import UNFUSED_OPS, types_of
from unpool import native

_FLAG = st.integers(0, 1)
# The longest axes, by rank: long enough for several vectors and a remainder.
_LONGEST = {1: [300], 2: [20, 80], 3: [6, 9, 40]}


def _each(draw, size, strategy):
    return [draw(strategy(n)) for n in size]


def _window(draw, n):
    dilation = draw(st.sampled_from([1, 1, 1, 2, 3]))
    kernel = draw(st.integers(1, 4) | st.integers(1, n + 2))
    reach = (kernel - 1) * dilation + 1
    before = draw(st.just(0) | st.integers(0, reach - 1))
    after = max(draw(st.just(before) | st.integers(0, reach - 1)), reach - n - before)
    stride = draw(st.sampled_from([kernel, 2, 1]) | st.integers(1, 9))
    return reference.Window(kernel, stride, before, after, dilation)


def _meets_the_input(window, n, count):
    origins = (j * window.stride - window.before for j in range(count))
    taps = range(0, window.reach, window.dilation)
    return all(any(0 <= origin + tap < n for tap in taps) for origin in origins)


def _pool_settings(draw, op, size):
    windows = [_window(draw, n) for n in size]
    kernel, strides, before, after, dilations = map(list, zip(*windows, strict=True))
    chosen = {"kernel_shape": kernel, "strides": strides, "pads": before + after}
    chosen |= {"dilations": dilations, "ceil_mode": draw(_FLAG), "spatial_rank": len(size)}
    assume(all(map(_meets_the_input, windows, size, reference.pooled_size(chosen, size))))
    assume("Compact" not in op or math.prod(kernel) <= 256)
    return chosen


def _pads(draw, size):
    before = _each(draw, size, lambda n: st.integers(0, min(n - 1, 3)) | st.integers(1 - n, n - 1))
    axes = zip(size, before, strict=True)
    return before + [draw(st.integers(max(1 - n, 1 - n - pad), n - 1)) for n, pad in axes]


def _nearest_settings(draw, op, size):
    chosen = {"exact": draw(_FLAG)}
    if draw(_FLAG):
        chosen["output_size"] = _each(draw, size, lambda n: st.integers(1, 3 * n))
    else:
        chosen["scales"] = _each(draw, size, lambda n: st.integers(1, 5))
        divisors = _each(draw, size, lambda n: st.just(1) | st.integers(1, min(n, 4)))
        chosen["scale_divisors"] = divisors
        if draw(_FLAG):
            chosen["ratios"] = [c / a for a, c in zip(chosen["scales"], divisors, strict=True)]
    if not op.endswith("Grad") and draw(_FLAG):
        chosen["pads"] = _pads(draw, reference.given_size(chosen, size))
    return chosen


@st.composite
def cases(draw):
    op = draw(st.sampled_from(sorted(UNFUSED_OPS)))
    rank = draw(st.integers(1, 3))
    size = _each(draw, _LONGEST[rank], lambda longest: st.integers(1, longest))
    batch = draw(st.sampled_from([(1,), (2,), (1,), (), (3,), (9,), (2, 2), (0,)]))
    channels = draw(st.sampled_from([1, 2, 3, 4, 5, 8, 16, 19, 32]))
    if math.prod([*batch, channels, *size]) > 30_000:
        batch = (1,)
    if "Adaptive" in op:
        chosen = {"output_size": _each(draw, size, lambda n: st.integers(1, n + 2))}
    elif "Nearest" in op:
        chosen = _nearest_settings(draw, op, size)
    elif "ToSize" in op:
        chosen = {"mode": draw(st.integers(0, 3))}
        chosen["output_size"] = _each(draw, size, lambda n: st.integers(n + 2, n + 12))
        chosen["align"] = _each(draw, size, lambda n: st.integers(0, 3))
        chosen["margins"] = _each(draw, size, lambda n: st.integers(0, 2))
    elif "Border" in op and (mode := draw(st.integers(0, 3))):
        pads = _each(draw, size * 2, lambda n: st.integers(0, min(3 * n, 12)))
        chosen = {"mode": mode, "pads": _pads(draw, size) if mode == 1 and draw(_FLAG) else pads}
    elif "Pad" in op:
        long_pads = _each(draw, size * 2, lambda n: st.integers(0, min(3 * n, 12)))
        chosen = {"pads": _pads(draw, size) if draw(_FLAG) else long_pads}
    else:
        chosen = _pool_settings(draw, op, size)
    chosen["spatial_rank"] = rank
    for flag in "return_indices", "relu":
        if flag in native.table()[op].attributes:
            chosen[flag] = draw(_FLAG)
    options = {"size_input": draw(st.booleans()), "seed": draw(st.integers(0, 2**16))}
    if op.startswith("IndexedUnpool"):
        options["indices"] = draw(st.sampled_from(["pooled", "permuted", "repeated"]))
        options["window_attributes"] = draw(st.booleans())
    varied = (draw(st.sampled_from(list(choices))) for choices in (types_of(op), LAYOUTS, FILLS))
    return Case(op, (*batch, channels, *size), chosen, *varied, **options)
