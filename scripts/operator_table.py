"""Writes docs/operators.md from the importer's own tables: `python -m scripts.operator_table`."""

from collections.abc import Iterable
from pathlib import Path

from onnx import defs

from netkiln.base import limits
from netkiln.frontends.deferred import MAX_PARAMETER_SIZE
from netkiln.frontends.onnx.library import NEWEST_OPSET, has_body, schema_of
from netkiln.frontends.onnx.registry import CONVERTERS, find_converter

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
OLDEST_OPSET = 7

INTRODUCTION = f"""\
# ONNX operators

<!-- Written by `python -m scripts.operator_table`. Edit that script, not this page. -->

netkiln imports opsets {OLDEST_OPSET} to {NEWEST_OPSET}, each with its own meaning, and the functions that a model defines. A model
that uses any other operator is refused before compiling starts, with a list of them all and of their nodes.

## Types

Tensors may be bool, any integer type, float16, bfloat16, float32 or float64. The 8-, 6-, 4- and 2-bit types are
storage: they can be cast, moved and quantized. Complex numbers are refused.

Strings can be moved, compared and looked up, as labels and categories are. An operator that reads their text is refused, and
so is a string in a subgraph or a function. [Strings, dictionaries and sequences](python.md#strings-dictionaries-and-sequences)
says how they are passed.

Float16 values stay in float32 between operators, in subgraphs too, so a norm that is written out does not overflow.
They are rounded at a Cast to float16, at the model's outputs, around QuantizeLinear, DequantizeLinear and
[your own operators](adding-an-operator.md), and where Gather, Concat or the like moves a large float16 constant.

## Sizes that share a name

Axes of the inputs that share a name must be equal where the graph matches or broadcasts them, and then a 1 against
another size is an error too. Otherwise they may differ. A name that you give in `shapes=` always stands for one size,
and so does each name in an [exported](export.md) C library: name them apart with `--shape` there.

## ONNX Runtime's operators

The `com.microsoft` operators listed below follow ONNX Runtime 1.32's schemas, and need no import of their domain. They
include all that `quantize_dynamic` writes by default. These features are refused by name:

| Operator | Refused |
|---|---|
| Attention, QAttention | `do_rotary`, `past_present_share_buffer`, and masks of rank 4 or of 3 * batch + 2 positions |
| MultiHeadAttention | `past_sequence_length`, `cache_indirection`, the output `qk`, and the same masks |
| GroupQueryAttention | A quantized cache, and `sliding_window_cache` |
| RotaryEmbedding | `is_packed_batching`, and a `scale` other than 1 |
| MatMulNBits | `weight_prepacked` |
| MoE, QMoE | `use_sparse_mixer`, `swiglu_limit_after_activation`, the activations `relu2` and `geglu`, and weights other than integers of 2, 4 or 8 bits |

With `rotary_embedding_dim` and caches of half the head size, RotaryEmbedding reads them as ONNX Runtime's CPU does: as
one run of rows that are each half of `rotary_embedding_dim` long. As there too, QMoE without `router_weights` always
normalizes its experts' shares. MatMulBnb4's weights are widened to floats when the model compiles.

## What a run may decide

| What depends on the inputs | Examples | Effect |
|---|---|---|
| A size | Reshape's shape, Slice's bounds, Pad's amounts, TopK's k, NonZero | The model compiles once. |
| A rank, an axis or a sequence's length, through a shape or a parameter of at most {MAX_PARAMETER_SIZE:,} elements | Axes that are an input; an input of unknown rank; an If whose branches differ in rank | The model compiles on first use, for each such shape or value. It cannot be saved or cross-compiled as it is. |
| The same, through computing with the data | Squeeze without axes, after NonZero | The model is refused. |

## Where results may differ from other engines'

| Case | netkiln |
|---|---|
| A size from `Shape` that is 0 at run time, in Reshape's shape | It stays 0 and does not copy an axis, so an empty batch keeps its other sizes. |
| Loop without a `cond` input | The body's condition is ignored, as the specification says. |
| Integer Div or Mod by 0 | The result is 0. |
| Cast from a float that an integer type cannot hold | It saturates, and NaN gives 0. The 4- and 2-bit types follow the installed ml_dtypes. |
| Atan(y / x), with pi added or subtracted by the signs of x and y, as PyTorch exports atan2 | It is atan2: 0 or ±pi at the origin, not NaN, and a zero's sign picks the side. |
| MatMulNBits with `g_idx` and packed zero points | The zero points count. ONNX Runtime's CPU ignores them. |
| TreeEnsembleClassifier with two classes | The label is the class with the higher score. ONNX Runtime's may not be, if both classes have weights, or if no weight is negative under `LOGISTIC`. |
| Random operators | The distributions are ONNX's; the draws are netkiln's own. |

## Limits

| Of | Limit |
|---|---|
| A tensor's rank | {limits.MAX_RANK} |
| Nodes, with functions expanded | {limits.MAX_NODES:,} |
| Nesting of subgraphs and function calls | {limits.MAX_NESTING} |
| Tensors in a sequence, and trips of a Loop that carries one | {limits.MAX_SEQUENCE:,} |
"""  # noqa: E501


def supported_opsets(domain: str, op_type: str) -> list[int]:
    candidates = [1] if domain else range(OLDEST_OPSET, NEWEST_OPSET + 1)
    return [
        opset
        for opset in candidates
        if find_converter(domain, op_type, opset) or has_body(schema_of(domain, op_type, opset))
    ]


def domain_section(domain: str, op_types: Iterable[str]) -> list[str]:
    supported, missing = [], []
    for op_type in sorted(op_types):
        if not (opsets := supported_opsets(domain, op_type)):
            missing.append(op_type)
            continue
        source = "netkiln" if find_converter(domain, op_type, opsets[-1]) else "ONNX's function body"
        supported.append(f"| {op_type} | {opsets[0]} | {source} |")
    lines = ["", f"## {domain or 'ai.onnx'}"]
    if supported:
        lines += ["", "| Operator | From opset | Defined by |", "|---|---|---|", *supported]
    if missing:
        lines += ["", f"Not supported: {', '.join(missing)}."]
    return lines


def page() -> str:
    known = {*CONVERTERS, *((schema.domain, schema.name) for schema in defs.get_all_schemas())}
    lines = INTRODUCTION.splitlines()
    for domain in sorted({domain for domain, _ in known}):
        lines += domain_section(domain, (op_type for its_domain, op_type in known if its_domain == domain))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
