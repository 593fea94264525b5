"""`convert` on graphs that share, nest or merely resemble the patterns."""

import numpy as np
import onnx
import pytest

import unpool
from converting import (
    TARGETS,
    assert_same,
    converted,
    keeps_result,
    only,
    op_types,
    parse,
    random,
    reasons,
    run,
)
from unpool import UnpoolError

X = random(2, 3, 4, 6)
CONSTANTS = """
    zeros = Constant<value_ints=[0,0]>()  ones = Constant<value_ints=[1,1]>()
    axes = Constant<value_ints=[2,3]>()  last = Constant<value_ints=[-1]>()
"""
POOL = """
    pooled, whole = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
    same, positions = MaxPool<kernel_shape=[1,1]>(x)
    firsts = Slice(positions, zeros, ones, axes)
    indices = Sub(whole, firsts)
"""
UNPOOL = """
    size = Constant<value_ints=[2,3,4,6]>()
    offsets = Constant<value=int64[2,3,1,1] {0,24,48,72,96,120}>()
    across = Add(indices, offsets)
    flat = Reshape(across, last)
    column = Unsqueeze(flat, last)
    canvas = ConstantOfShape<value=float[1] {0}>(size)
    data = Reshape(canvas, last)
    updates = Reshape(pooled, last)
    scattered = ScatterND(data, column, updates)
    y = Reshape(scattered, size)
"""


def graph(body, outputs="float[?,?,?,?] y", inputs="float[2,3,4,6] x", rest="", **options):
    return parse(f"g ({inputs}) => ({outputs}) {{ {CONSTANTS} {body} }} {rest}", **options)


def edited(text, old, new):
    assert old in text
    return text.replace(old, new)


def test_only_what_a_replacement_leaves_dead_is_removed():
    model = graph(f"{POOL} {UNPOOL} idle = Neg(x)")
    model.graph.initializer.append(onnx.numpy_helper.from_array(X, "spare"))
    result, _ = keeps_result(model, X)
    assert [node.op_type for node in result.graph.node] == [
        "IndexedMaxPool",
        "IndexedUnpool",
        "Neg",
    ]
    assert [tensor.name for tensor in result.graph.initializer] == ["spare"]


@pytest.mark.parametrize("producer", ["", "pytorch"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0,24,48,72,96,120", "0,24,48,72,120,96"),
        ("0,24,48,72,96,120", "0,23,46,69,92,115"),
        ("0,24,48,72,96,120", "0,0,0,0,0,0"),
        ("int64[2,3,1,1] {0,24,48,72,96,120}", "int64[1,3,1,1] {0,24,48}"),
        ("int64[2,3,1,1] {0,24,48,72,96,120}", "int64[1,1,2,3] {0,24,48,72,96,120}"),
        ("float[1] {0}", "float[1] {1}"),
        ("float[1] {0}", "float[1] {-0.0}"),
        ("Reshape(canvas, last)", "Reshape(x, last)"),
        ("ScatterND(", 'ScatterND<reduction="max">('),
        ("[2,3,4,6]", "[2,3,5,6]"),
        ("Reshape(across, last)", "Reshape(indices, last)"),
        ("Add(indices, offsets)", "Sub(indices, offsets)"),
    ],
)
def test_a_scatter_that_only_resembles_an_unpool_stays(old, new, producer):
    result, _ = keeps_result(graph(POOL + edited(UNPOOL, old, new), producer=producer), X)
    assert "ScatterND" in op_types(result.graph)


@pytest.mark.parametrize("producer", ["", "pytorch"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[2,3,4,6]", "[2,3,6,4]"),
        (
            "y = Reshape(scattered, size)",
            "to = Constant<value_ints=[6,1,2,12]>() y = Reshape(scattered, to)",
        ),
        ("updates = Reshape(pooled,", "turned = Transpose(pooled) updates = Reshape(turned,"),
        ("(positions, zeros, ones, axes)", "(positions, zeros, twos, axes, twos)"),
        ("(positions, zeros, ones, axes)", "(positions, zeros, axes, axes)"),
        ("value_ints=[2,3]", "value_ints=[3,2]"),
        ("zeros, ones, axes)", "ones, twos, axes)"),
        ("<kernel_shape=[1,1]>", "<kernel_shape=[1,2]>"),
        ("strides=[2,2]>", "strides=[2,2], storage_order=1>"),
        ("Sub(whole, firsts)", "Sub(whole, whole)"),
        ("MaxPool<kernel_shape=[1,1]>(x)", "MaxPool<kernel_shape=[1,1]>(pooled)"),
    ],
)
def test_variations_keep_their_result(old, new, producer):
    text = f"{CONSTANTS} twos = Constant<value_ints=[2,2]>() {POOL}"
    changes_pool = old in text
    body = edited(text if changes_pool else text + UNPOOL, old, new)
    output = "int64[?,?,?,?] indices" if changes_pool else "float[?,?,?,?] y"
    keeps_result(parse(f"g (float[2,3,4,6] x) => ({output}) {{ {body} }}", producer=producer), X)


@pytest.mark.parametrize("target", [*TARGETS, "portable"])
@pytest.mark.parametrize(
    "extra", ["whole", "indices", "positions", "firsts", "across", "scattered", "canvas"]
)
def test_any_value_of_a_pattern_may_be_an_output(extra, target):
    kinds = {"scattered": "float[?]", "canvas": "float[?,?,?,?]"}
    model = graph(POOL + UNPOOL, f"float[?,?,?,?] y, {kinds.get(extra, 'int64[?,?,?,?]')} {extra}")
    result, report = keeps_result(model, X, target=target)
    assert [output.name for output in result.graph.output] == ["y", extra]
    assert ("max_unpool" in [entry.family for entry in report.replaced]) == (target != "portable")
    assert not report.left


def test_matches_may_share_nodes():
    second = """
        negative = Neg(updates)
        scattered2 = ScatterND(data, column, negative)
        y2 = Reshape(scattered2, size)
        again = Sub(whole, firsts)
        pooled3, whole3 = MaxPool<kernel_shape=[3,3]>(x)
        indices3 = Sub(whole3, firsts)
    """
    names = ["float y", "float y2", "int64 indices", "int64 again", "int64 indices3"]
    outputs = ", ".join(name.replace(" ", "[?,?,?,?] ") for name in names)
    result, report = keeps_result(graph(POOL + UNPOOL + second, outputs), X)
    assert len(report.replaced) == 4
    assert not {"MaxPool", "ScatterND", "Sub", "Add"} & set(op_types(result.graph))


@pytest.mark.parametrize("order", [("max_pool", "max_unpool"), ("IndexedUnpool", "max_pool")])
def test_families_can_be_converted_one_at_a_time(order):
    model = graph(POOL + UNPOOL)
    for family in order:
        model, report = keeps_result(model, X, ops=[family])
        assert len(report.replaced) == 1
    assert op_types(model.graph) == ["IndexedMaxPool", "IndexedUnpool"]


@pytest.mark.parametrize("options", [{"ops": ["avg_pool"]}, {"ops": 3}, {"target": "tensorrt"}])
def test_unknown_options_are_refused(options):
    with pytest.raises(UnpoolError, match="choose from"):
        converted(graph(POOL + UNPOOL), **options)


PLANAR = "y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(pooled, indices)"


@pytest.mark.parametrize(
    ("producer", "name", "is_pytorch"),
    [
        ("pytorch", "g", True),
        ("", "torch_jit", True),
        ("onnx.quantize", "torch-jit-export", True),
        ("", "g", False),
        ("", "main_graph", False),
        ("tf2onnx", "torch_jit", False),
    ],
)
def test_indices_within_planes_fed_to_max_unpool(producer, name, is_pytorch):
    model = graph(POOL + PLANAR, producer=producer)
    model.graph.name = name
    result, report = converted(model)
    assert_same(run(result, X), run(graph(POOL + UNPOOL) if is_pytorch else model, X))
    assert is_pytorch or "within a plane" in reasons(report)


def test_max_unpool_of_unknown_indices_in_a_pytorch_file_is_left():
    inputs = "float[2,3,2,3] pooled, int64[2,3,2,3] indices"
    assert "may count" in reasons(converted(graph(PLANAR, inputs=inputs, producer="pytorch"))[1])


def test_scatter_of_unknown_indices_needs_pytorchs_meaning():
    inputs = "float[2,3,2,3] pooled, int64[2,3,2,3] indices"
    arrays = random(2, 3, 2, 3), np.arange(36).reshape(2, 3, 2, 3) % 24
    assert keeps_result(graph(UNPOOL, inputs=inputs, producer="pytorch"), *arrays)[1].replaced
    assert "past its plane" in reasons(keeps_result(graph(UNPOOL, inputs=inputs), *arrays)[1])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("condition", [True, False])
def test_branches(condition, target):
    head, _, sub = POOL.strip().rpartition("\n")
    branch = f"b () => (float[?,?,?,?] y) {{ {sub} {UNPOOL} }}"
    model = graph(
        f"{head} chosen = If<then_branch={branch}, else_branch={branch}>(c)"
        "z = GlobalMaxPool(chosen)",
        "float[?,?,?,?] chosen, float[?,?,?,?] z",
        "float[2,3,4,6] x, bool c",
    )
    _, report = keeps_result(model, X, np.array(condition), target=target)
    assert (len(report.replaced), report.left) == (4, [])


def test_loop_body():
    body = f"""b (int64 i, bool go, float[2,3,4,6] x) => (bool on, float[2,3,4,6] z)
        {{ {POOL} {UNPOOL} z = Add(x, y) on = Identity(go) }}"""
    model = graph(
        f"n = Constant<value_int=3>() end = Loop<body={body}>(n, , start)",
        "float[2,3,4,6] end",
        "float[2,3,4,6] start",
    )
    assert len(keeps_result(model, X)[1].replaced) == 2


FUNCTION = '<domain: "local", opset_import: ["": 18, "local": 1]>'


@pytest.mark.parametrize("target", TARGETS)
def test_local_functions(target):
    functions = f"""
        {FUNCTION} Inner (x) => (y) {{ {CONSTANTS} {POOL} {UNPOOL} }}
        {FUNCTION} Outer (x) => (y) {{ t = local.Inner(x) n = Neg(t) y = local.Inner(n) }}"""
    result, report = keeps_result(graph("y = local.Outer(x)", rest=functions), X, target=target)
    assert not report.left
    if target == "default":
        (function,) = result.functions
        assert op_types(function).count("IndexedUnpool") == 2


def test_an_inlined_function_brings_its_imports():
    functions = f"""
        <domain: "deep", opset_import: ["": 18]> Flip (x) => (y) {{ y = Neg(x) }}
        <domain: "local", opset_import: ["": 18, "deep": 1]>
        Inner (x) => (y) {{ t = deep.Flip(x) y = GlobalMaxPool(t) }}
        {FUNCTION} Outer (x) => (y) {{ y = local.Inner(x) }}"""
    model = graph("y = local.Outer(x)", rest=functions)
    model.opset_import.add(domain="deep", version=1)
    assert keeps_result(model, X)[1].replaced


@pytest.mark.parametrize(("second", "reason"), [(2, ""), (3, "do not agree on 'k'")])
def test_function_attributes(second, reason):
    function = f"{FUNCTION} Pool <k> (x) => (y) {{ y = MaxPool<kernel_shape: ints = @k>(x) }}"
    model = graph(f"t = local.Pool<k=[2,2]>(x) y = local.Pool<k=[{second},2]>(t)", rest=function)
    _, report = keeps_result(model, X)
    assert reason in reasons(report)
    assert bool(report.replaced) != bool(reason)


def test_stale_annotations_are_not_baked_in():
    pair = """
        t = Relu(x)
        pooled, whole = MaxPool<kernel_shape=[2,2], strides=[2,2]>(t)
        size = Shape(t)
        y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(pooled, whole, size)"""
    model = onnx.shape_inference.infer_shapes(graph(pair), data_prop=True)
    for axis in (2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = "?"
    result, _ = converted(model)
    del result.graph.value_info[:]
    result.graph.output[0].type.tensor_type.ClearField("shape")
    assert_same(
        run(result, random(2, 3, 8, 10)),
        run(graph(pair, inputs="float[2,3,8,10] x"), random(2, 3, 8, 10)),
    )


def as_users_open_it(model, *inputs):
    """With ONNX Runtime's optimisations, which fold a Shape node by what is declared."""
    session = unpool.session(model.SerializeToString(), "CPUExecutionProvider", optimize=False)
    return session.run(None, {i.name: x for i, x in zip(model.graph.input, inputs, strict=True)})


@pytest.mark.parametrize("target", [*TARGETS, "portable"])
@pytest.mark.parametrize("inputs", ["float[1,2,h,w] x", "float[-1,2,6,6] x"])
def test_stale_annotations_do_not_reach_the_runtime(inputs, target):
    text = """g ({}) => (int64[?,?,?,?] i) <{}>
        {{ a = Relu(x)  y, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a) }}"""
    x = random(2 if "-1" in inputs else 1, 2, 6, 6)
    stale = "float[1,2,6,6] a" if "-1" in inputs else "float[1,2,4,4] a"
    result, _ = converted(parse(text.format(inputs, stale)), target=target)
    assert_same(as_users_open_it(result, x), run(parse(text.format("float[n,c,h,w] x", "")), x))


@pytest.mark.parametrize("target", TARGETS)
def test_a_loop_may_change_the_size_that_its_body_declares(target):
    body = """b (int64 i, bool go, float[1,1,4,4] a) => (bool on, float[?,?,?,?] c)
        { c = Resize(a, , twice)  on = Identity(go) }"""
    model = parse(f"""g (float[1,1,4,4] x, int64 n) => (float[?,?,?,?] y)
        <float[4] twice = {{1,1,2,2}}> {{ y = Loop<body={body}>(n, , x) }}""")
    result, report = converted(model, target=target)
    x = random(1, 1, 4, 4)
    assert report.replaced
    assert_same(as_users_open_it(result, x, np.array(3)), [x.repeat(8, 2).repeat(8, 3)])


def test_an_initializer_that_a_caller_can_override_is_not_constant():
    model = parse("""g (float[2,4] x, int64[4] pads) => (float[?,?] y) <int64[4] pads = {0,1,0,1}>
        { y = Pad<mode="reflect">(x, pads) }""")
    assert "not constant" in reasons(converted(model)[1])


def test_names_and_metadata_survive():
    model = graph(POOL + UNPOOL + "unpool_0_Constant_0 = Neg(x)", "float[2,3,4,6] y")
    model.doc_string, model.model_version, model.graph.output[0].doc_string = "about", 7, "result"
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    only(model.graph, "ScatterND").name = "decoder\x1b[2J"
    result, _ = converted(model)
    assert result.doc_string.startswith("about\n\n") and "unpool.session" in result.doc_string
    assert converted(result, target="portable")[0].doc_string == "about"
    for field in ("model_version", "metadata_props", "ir_version"):
        assert getattr(result, field) == getattr(model, field)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    assert only(result.graph, "IndexedUnpool").name == "decoder\x1b[2J"
    shapes = {
        v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in result.graph.value_info
    }
    assert shapes == {"pooled": [2, 3, 2, 3], "indices": [2, 3, 2, 3]}


def test_huge_constants_and_long_chains_are_not_evaluated():
    squares = " ".join(f"s{i + 1} = Mul(s{i}, s{i})" for i in range(3000))
    model = graph(
        f"""huge = Constant<value_ints=[1000000, 1000000]>()
        filled = ConstantOfShape<value=int64[1] {{1}}>(huge)
        count = ReduceMax<keepdims=0>(filled)
        size = Shape(x)  s0 = Add(size, count)  {squares}
        pads = Concat<axis=0>(s3000, s3000)
        y = Pad<mode="reflect">(x, pads)""",
        inputs="float[n,c,h,w] x",
    )
    assert "not constant" in reasons(converted(model)[1])


@pytest.mark.parametrize(
    "node", ["Sub(x)", "Sub(x, )", "MaxPool<kernel_shape=2>(x)", "Neg(nothing)"]
)
def test_malformed_nodes_are_named(node):
    with pytest.raises(UnpoolError, match=f"not (valid|an) ONNX.*{node[:3]}"):
        converted(graph(f"y = {node}"))
