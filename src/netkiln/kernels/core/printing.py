"""Kernels and their formulas as text for people. `op0`, `op1` and so on are a kernel's operands."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from netkiln.kernels.core import formula as terms
from netkiln.kernels.core.formula import Formula, Guards, Index, Load, Store
from netkiln.lang import Target


def kernel_lines(kernel: Any) -> Iterator[str]:
    """A line for each field that says something."""
    for field in fields(kernel):
        thing = getattr(kernel, field.name)
        if (
            thing is None
            or (thing is False and field.default is False)
            or isinstance(thing, Target)
            or (isinstance(thing, tuple) and not thing)
        ):
            continue
        if is_dataclass(thing) and not isinstance(thing, Formula | Load | Store) and thing.__dataclass_params__.repr:  # type: ignore[union-attr]
            yield f"{field.name}:"
            yield from ("  " + line for line in kernel_lines(thing))
        else:
            yield f"{field.name}: {_text(thing)}"


def _text(thing: object) -> str:
    if isinstance(thing, Index):
        return f"{thing} < {thing.extent}"
    if isinstance(thing, Load):
        return _formula(Formula((thing,)))
    if isinstance(thing, Store):
        return f"op{thing.operand}[{thing.offset}]"
    if isinstance(thing, Formula):
        return _formula(thing)
    return ", ".join(map(_text, thing)) if type(thing) is tuple else str(thing)


def _formula(formula: Formula) -> str:
    """As one expression, after the lookups and the terms that are used more than once."""
    uses = Counter(position for term in formula.terms if isinstance(term, terms.Apply) for position in term.arguments)
    texts: list[str] = []
    statements = []
    for position, term in enumerate(formula.terms):
        match term:
            case Load(operand, offset, _, guards):
                text = f"op{operand}[{offset}]" + (f" if {_conditions(guards)}" if guards else "")
            case Store(operand, offset, value, combine):
                text = f"op{operand}[{offset}] {'' if combine == 'replace' else combine}= {texts[value]}"
            case terms.Literal(bits, dtype):
                text = str(np.array(bits, f"u{dtype.itemsize}").view(dtype))
            case terms.SizeOf(size):
                text = str(size)
            case terms.Holds(guards):
                text = _conditions(guards)
            case terms.Apply(op, arguments, dtype):
                text = f"{dtype if op == 'cast' else op}({', '.join(texts[each] for each in arguments)})"
            case terms.Lookup(index, value):
                text = str(index)
                statements.append(f"{index} = checked({texts[value]})")
            case terms.Given():
                text = "result"
        if uses[position] > 1 and isinstance(term, terms.Apply | Load):
            statements.append(f"t{position} = {text}")
            text = f"t{position}"
        texts.append(text)
    return "; ".join([*statements, texts[-1]])


def _conditions(guards: Guards) -> str:
    return " and ".join(f"{guard} >= 0" for guard in guards)
