"""Small ONNX models with state, and the same steps on ONNX Runtime with the state passed by hand."""

import numpy as np
from onnx import numpy_helper, parser

from tests.frontends.onnx_models import floats, run_onnxruntime

VOCABULARY, WIDTH = 50, 64


def _model(text, **weights):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


def grouped_decoder(window=-1):
    """As ONNX Runtime GenAI's builder writes one, with four heads on two KV heads."""
    cache = "float[batch, 2, {}, head_size]"
    past, present = cache.format("past"), cache.format("total")
    return _model(
        f"""(int64[batch, tokens] input_ids, int64[batch, total] attention_mask, {past} past_key, {past} past_value)
        => (float[batch, tokens, {VOCABULARY}] logits, {present} present_key, {present} present_value) {{
            x = Gather(table, input_ids)
            qkv = MatMul(x, projection)
            counts = ReduceSum(attention_mask, one)
            last = Sub(counts, one)
            lengths = Cast<to = 6>(last)
            shape = Shape(attention_mask)
            width = Gather(shape, second)
            total = Cast<to = 6>(width)
            mixed, present_key, present_value = com.microsoft.GroupQueryAttention
                <num_heads = 4, kv_num_heads = 2, do_rotary = 1, local_window_size = {window}>
                (qkv, "", "", past_key, past_value, lengths, total, cos, sin)
            logits = MatMul(mixed, head)
        }}""",
        table=floats(VOCABULARY, WIDTH),
        projection=floats(WIDTH, 128) / 8,
        head=floats(WIDTH, VOCABULARY),
        cos=np.cos(floats(700, 8)),
        sin=np.sin(floats(700, 8)),
        one=[1],
        second=1,
    )


def concatenating_decoder():
    """As exporters write one out. It has no mask, so a token also sees the later ones of its own call."""
    return _model(
        f"""(int64[batch, tokens] input_ids, int64[batch, tokens] position_ids, float[batch, past, {WIDTH}] past_keys)
        => (float[batch, tokens, {WIDTH}] logits, float[batch, total, {WIDTH}] present_keys) {{
            words = Gather(table, input_ids)
            places = Gather(positions, position_ids)
            x = Add(words, places)
            present_keys = Concat<axis = 1>(past_keys, x)
            keys = Transpose<perm = [0, 2, 1]>(present_keys)
            scores = MatMul(x, keys)
            weights = Softmax(scores)
            logits = MatMul(weights, present_keys)
        }}""",
        table=floats(VOCABULARY, WIDTH) / 8,
        positions=floats(700, WIDTH) / 8,
    )


def recurrent():
    return _model(
        """(int64[batch, 1] input_ids, float[batch, 8] h_in) => (float[batch, 8] logits, float[batch, 8] h_out) {
            rows = Gather(table, input_ids)
            x = Squeeze(rows, one)
            mixed = MatMul(h_in, w)
            sums = Add(mixed, x)
            h_out = Tanh(sums)
            logits = Add(h_out, h_in)
        }""",
        table=floats(VOCABULARY, 8),
        w=floats(8, 8) / 3,
        one=[1],
    )


def calls_of(*counts, seed=0, batch=1):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, VOCABULARY, (batch, count)) for count in counts]


def peer_logits(model, calls):
    batch, length, results = len(calls[0]), 0, []
    sizes = {"batch": batch, "past": 0, "head_size": 16}
    declared = {each.name: each.type.tensor_type.shape.dim for each in model.graph.input}
    names = list(declared)[1 - len(model.graph.output) :]
    state = [np.zeros([sizes.get(d.dim_param, d.dim_value) for d in declared[name]], np.float32) for name in names]
    for ids in calls:
        total = length + ids.shape[1]
        usual = {
            "attention_mask": np.ones((batch, total), np.int64),
            "position_ids": 0 * ids + np.arange(length, total),
        }
        inputs = {"input_ids": ids, **{name: usual[name] for name in usual if name in declared}}
        logits, *state = run_onnxruntime(model, inputs | dict(zip(names, state, strict=True)))
        results.append(logits)
        length = total
    return results


def logits_of(session, calls):
    return [session.run({"input_ids": ids})["logits"] for ids in calls]
