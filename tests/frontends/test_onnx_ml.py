"""The operators of `ai.onnx.ml` and the strings around them, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import netkiln as nk
from netkiln.frontends.onnx import import_model
from netkiln.ops.reference import evaluate
from tests.frontends.onnx_models import (
    assert_same,
    check_model,
    floats,
    parse,
    run,
    run_onnx_reference,
    run_onnxruntime,
)

ML = "ai.onnx.ml"
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
LEVELS = np.float32([-np.inf, -1, -0.0, 0, 0.5, 1, 2, np.inf])
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]


def words(*entries):
    return np.array(entries, object)


def ml_model(op_type, *arrays, outputs=1, version=3, **attributes):
    feed = {f"x{n}": array for n, array in enumerate(arrays)}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), ["n", *x.shape[1:]])
        for name, x in feed.items()
    ]
    results = [helper.make_empty_tensor_value_info(f"y{n}") for n in range(outputs)]
    node = helper.make_node(op_type, list(feed), [each.name for each in results], domain=ML, **attributes)
    imports = [helper.make_opsetid("", 21), helper.make_opsetid(ML, version)]
    return helper.make_model(
        helper.make_graph([node], "g", inputs, results), opset_imports=imports, ir_version=10
    ), feed


def check(*arguments, **attributes):
    check_model(*ml_model(*arguments, **attributes))


def forest(seed, prefix, targets, trees=17, modes=MODES, weights=(-1, 1)):
    """Each leaf weighs every one of `targets`."""
    rng, nodes, leaves = np.random.default_rng(seed), [], []
    for tree in range(trees):
        count, node = 1, 0
        while node < count:
            if node < 12 and rng.random() < 0.75:
                mode, level = str(rng.choice(modes)), float(rng.choice(LEVELS))
                nodes.append((tree, node, mode, int(rng.integers(4)), level, count, count + 1, int(rng.integers(2))))
                count += 2
            else:
                nodes.append((tree, node, "LEAF", 0, 0.0, 0, 0, 0))
                leaves += [(tree, node, each, rng.uniform(*weights)) for each in targets(tree)]
            node += 1
    names = ["treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids"]
    names = [f"nodes_{each}" for each in (*names, "missing_value_tracks_true")]
    names += [f"{prefix}_{each}" for each in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, [*zip(*nodes, strict=True), *zip(*leaves, strict=True)], strict=True))


def rows(count=200, dtype=np.float32):
    return np.random.default_rng(0).choice([*LEVELS, np.nan, 0.7], (count, 4)).astype(dtype)


@settings(max_examples=12, deadline=None)
@given(
    st.integers(0, 10**6), st.sampled_from(["SUM", "AVERAGE", "MIN", "MAX"]), st.sampled_from([1, 3, 15]), st.booleans()
)
def test_trees_of_every_mode_with_missing_values(seed, aggregate, targets, is_double):
    attributes = forest(seed, "target", lambda tree: [tree % targets] if seed % 2 else range(targets))
    attributes |= {"n_targets": targets, "aggregate_function": aggregate, "base_values": [0.5] * targets}
    model, feed = ml_model("TreeEnsembleRegressor", rows(dtype="d" if is_double else "f"), **attributes)
    check_model(model, feed)
    assert_same(list(evaluate(import_model(model), feed).values()), run(model, feed), 1e-6, 1e-6)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_trees_of_several_classes(transform):
    attributes = forest(1, "class", lambda tree: [tree % 3]) | {"base_values": [0.1, 0.2, 0.3]}
    check(
        "TreeEnsembleClassifier",
        rows(),
        outputs=2,
        classlabels_strings=["a", "é", ""],
        post_transform=transform,
        **attributes,
    )


@pytest.mark.parametrize(("transform", "weights"), [("NONE", (0, 0.06)), *((each, (-1, 1)) for each in TRANSFORMS)])
@pytest.mark.parametrize("base", [{}, {"base_values": [-0.02]}])
def test_trees_with_one_score_for_two_classes(transform, weights, base):
    attributes = forest(2, "class", lambda tree: [0], weights=weights) | base
    check(
        "TreeEnsembleClassifier", rows(), outputs=2, classlabels_int64s=[7, 3], post_transform=transform, **attributes
    )


def test_a_row_s_scores_do_not_depend_on_the_others_or_on_the_cpu():
    model, _ = ml_model("TreeEnsembleRegressor", rows(), n_targets=2, **forest(3, "target", lambda tree: [0, 1], 230))
    check_model(model, {"x0": rows()})
    many, compiled = rows(5000), nk.compile(model, threads=3)
    (expected,) = compiled.run({"x0": many}).values()
    for count in (0, 1, 7):
        np.testing.assert_array_equal(compiled.run({"x0": many[:count]})["y0"], expected[:count])
    with nk.connect("qemu://powerpc") as board:
        np.testing.assert_array_equal(
            board.load(nk.compile(model, target=board.target)).run({"x0": many})["y0"], expected
        )


STUMPS = {
    "nodes_treeids": [0] * 4,
    "nodes_nodeids": [0, 1, 2, 3],
    "nodes_modes": ["BRANCH_LEQ"] * 2 + ["LEAF"] * 2,
    "nodes_featureids": [0] * 4,
    "nodes_values": [0.0] * 4,
    "n_targets": 1,
    "nodes_truenodeids": [1, 2, 0, 0],
    "nodes_falsenodeids": [2, 3, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [2, 3],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2.0],
}


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"nodes_truenodeids": [1, 0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [1, 1, 0, 0]}, "cycle"),
        ({"nodes_falsenodeids": [2, 9, 0, 0]}, "dangling child"),
        ({"nodes_falsenodeids": [2, -1, 0, 0]}, "dangling child"),
        ({"nodes_nodeids": [0, 1, 2, 2]}, "same id"),
        ({"nodes_featureids": [0, 4, 0, 0]}, "4 features, but the trees read 5"),
        ({"nodes_featureids": [0, -1, 0, 0]}, "negative feature"),
        ({"nodes_modes": ["BRANCH_LEQ", "TWIG", "LEAF", "LEAF"]}, "unknown mode"),
        ({"nodes_values": [0.0]}, "equally long"),
        ({"target_ids": [0, 1]}, "not one of the 1"),
        ({"target_nodeids": [2, 8]}, "belongs to no node"),
    ],
)
def test_a_broken_tree_is_refused_when_it_loads(change, problem):
    with pytest.raises(nk.Error, match=problem):
        import_model(ml_model("TreeEnsembleRegressor", rows(), **STUMPS | change)[0])


def test_branches_may_share_a_child():
    check("TreeEnsembleRegressor", rows(), **STUMPS)


def numbers(*shape):
    return floats(*shape).ravel().tolist()


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("count", [1, 3])
def test_linear_models(transform, count):
    attributes = {"coefficients": numbers(count, 4), "intercepts": numbers(count), "post_transform": transform}
    check("LinearRegressor", floats(9, 4), targets=count, **attributes)
    check("LinearClassifier", floats(9, 4), outputs=2, classlabels_ints=[5, 2, 9][: max(count, 2)], **attributes)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("classes", [2, 4])
def test_support_vectors(kernel, classes):
    pairs, x = classes * (classes - 1) // 2, floats(30, 4)
    common = {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0], "support_vectors": numbers(2 * classes, 4)}
    own = {"coefficients": numbers(2 * classes), "rho": [0.1], "n_supports": 2 * classes, "one_class": classes // 4}
    check("SVMRegressor", x, **common, **own)
    own = {"coefficients": numbers(classes - 1, 2 * classes), "rho": numbers(pairs), "vectors_per_class": [2] * classes}
    own |= {"prob_a": numbers(1, pairs), "prob_b": numbers(pairs, 1)} if kernel in ("RBF", "LINEAR") else {}
    check("SVMClassifier", x, outputs=2, classlabels_strings=list("dcba")[:classes], **common, **own)


GAPS = np.float32([[1, np.nan, 0], [0, 0, 0], [-2, -3, -1]])


@pytest.mark.parametrize(
    ("op_type", "arrays", "attributes"),
    [
        ("Imputer", [GAPS], {"imputed_value_floats": [7.0, 8.0, 9.0], "replaced_value_float": np.nan}),
        ("Imputer", [np.int64([[1, -1]])], {"imputed_value_int64s": [4], "replaced_value_int64": -1}),
        *(("Normalizer", [np.nan_to_num(GAPS)], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("Scaler", [np.int64([[1, 5]])], {"offset": [0.5, 1.0], "scale": [2.0, 3.0]}),
        ("Binarizer", [floats(3, 4)], {"threshold": 0.2}),
        ("FeatureVectorizer", [floats(2, 3), floats(2, 2)], {"inputdimensions": [2, 3]}),
        ("OneHotEncoder", [words(["b"], ["new"], [""])], {"cats_strings": ["", "a", "b"]}),
        ("OneHotEncoder", [np.float32([3, 1])], {"cats_int64s": [1, 3], "zeros": 0}),
        (
            "CategoryMapper",
            [words("b", "new")],
            {"cats_strings": ["a", "b"], "cats_int64s": [4, 2], "default_int64": 9},
        ),
        ("CategoryMapper", [np.int64([2, 5])], {"cats_strings": ["a", "b"], "cats_int64s": [4, 2]}),
        ("LabelEncoder", [words("c", "x")], {"keys_strings": ["c"], "values_strings": ["d"], "default_string": "?"}),
        ("LabelEncoder", [GAPS], {"keys_floats": [1.0, np.nan, -3.0], "values_int64s": [5, 6, 7], "version": 4}),
        ("LabelEncoder", [np.arange(-3, 120)], {"keys_int64s": range(99, 0, -2), "values_floats": numbers(50)}),
        ("LabelEncoder", [words("b", "x")], {"classes_strings": ["a", "b"], "version": 1}),
        ("ZipMap", [floats(3, 2)], {"classlabels_strings": ["a", "b"]}),
        ("ZipMap", [floats(1, 2)], {"classlabels_int64s": [4, 9]}),
    ],
)
def test_preprocessing(op_type, arrays, attributes):
    check(op_type, *arrays, **attributes)


def test_an_unknown_category_fails_if_the_model_says_so():
    with pytest.raises(nk.Error, match="1 of its values are in none of its categories"):
        run(*ml_model("OneHotEncoder", words("a", "z"), cats_strings=["a"], zeros=0))


def test_dictionaries_as_an_input():
    model, _ = ml_model("DictVectorizer", floats(1), string_vocabulary=["a", "b", "c"])
    values = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.STRING, values))
    check_model(model, {"x0": {"c": 2.0, "a": 1.5}})


def test_strings_that_the_model_does_not_know_pass_through_and_survive_a_file(tmp_path):
    model = parse(
        "g (string[n] a, string[n] b) => (string[m] all, bool[n] same)"
        "{ all = Concat <axis = 0> (a, c) same = Equal(a, b) }"
    )
    model.graph.initializer.append(numpy_helper.from_array(words("own"), "c"))
    feed = {"a": words("x", "own", "日本", "y"), "b": words("x", "own", "z", "x")}
    nk.compile(model).save(tmp_path / "model.kiln")
    loaded = nk.load(tmp_path / "model.kiln")
    assert [each.dtype for each in (*loaded.inputs, *loaded.outputs)] == [object, object, object, bool]
    assert_same(list(loaded.run(feed).values()), run_onnx_reference(model, feed))
    assert loaded.run({"a": [b"own"], "b": np.array(["own"])})["same"].all()
    with pytest.raises(nk.Error, match="'a' must hold strings, not int"):
        loaded.run({"a": [1], "b": ["x"]})


@pytest.mark.parametrize("node", ["Cast <to = 1> (a)", "Unique(a)", "StringNormalizer(a)"])
def test_what_reads_the_text_is_refused_by_name(node):
    with pytest.raises(nk.Error, match=rf"{node[:4]}.*text of strings"):
        nk.compile(parse(f"g (string[n] a) => (float[n] y) {{ y = {node} }}"))


def test_a_sequence_may_change_its_length_and_its_sizes():
    text = "g (seq(float[n]) s, float[2] x) => (seq(float[n]) t, int64 k)"
    text += "{ t = SequenceInsert(s, x) k = SequenceLength(s) }"
    model, x = nk.compile(parse(text)), floats(2)
    for sequence in ([], [floats(3)], [floats(5)], [floats(1), floats(4)]):
        assert_same(list(model.run({"s": sequence, "x": x}).values()), [[*sequence, x], np.int64(len(sequence))])
    with pytest.raises(nk.Error, match="must be a list"):
        model.run({"s": x, "x": x})


def classifier_of_colours():
    model = parse("""g (string[n, 1] colour) => (string[n] label, seq(map(string, float)) scores) {
        hot = ai.onnx.ml.OneHotEncoder <cats_strings = ["red", "grün"]> (colour)
        row = Flatten(hot)
        label, raw = ai.onnx.ml.LinearClassifier <
            coefficients = [2.0, 0.0, 0.0, 3.0], intercepts = [0.0, 0.5], classlabels_strings = ["warm", "kühl"]
        > (row)
        scores = ai.onnx.ml.ZipMap <classlabels_strings = ["warm", "kühl"]> (raw)
    }""")
    model.opset_import.append(helper.make_opsetid(ML, 1))
    return model


def test_a_board_s_model_takes_and_gives_strings():
    model, feed = classifier_of_colours(), {"colour": words(["grün"], ["red"])}
    with nk.connect("qemu://aarch64") as board:
        results = board.load(nk.compile(model, target=board.target)).run(feed)
    assert_same(list(results.values()), run_onnxruntime(model, feed))
