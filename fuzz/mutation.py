"""Changes that keep an input's structure. JSON's parser is native code, so coverage cannot lead the way through it."""

import json
import re
import struct
from random import Random

_NUMBERS = [0, 1, -1, 2, 17, 255, 256, 2**20, 2**28, 2**31, 2**32, 2**47, 2**53, 2**62, 2**63 - 1, -(2**63)]
_VALUES = [
    *map(str, [*_NUMBERS, 2**63, 2**64, 10**40, 10**400]),
    *("0.5", "-0.0", "2.0", "1e-30", "1e-320", "3e38", "1e308", "1e999", "NaN", "Infinity", "-Infinity"),
    *("null", "true", "false", "[]", "{}", "[[]]", "[0]", '""', r'"\ud800"', r'"\u001b[2J"', r'"\u0000"', '"i4,("'),
]
_BEFORE_VALUE = re.compile(r"[:,\[{]\s*")
_DECODER = json.JSONDecoder()


def mutate(data: bytes, random: Random) -> bytes:
    text = data.decode("latin-1")
    starts = [found.end() for found in _BEFORE_VALUE.finditer(text)]
    spans = [span for _ in starts[:2] if (span := _value_at(text, random.choice(starts)))]
    if not spans:
        start = random.randrange(len(data) + 1)
        return data[:start] + struct.pack("<q", random.choice(_NUMBERS)) + data[start + 8 :]
    (start, end), other = spans[0], text[slice(*spans[-1])]
    value, depth = text[start:end], random.choice([1, 2, 17, random.randrange(900, 1100)])
    changed = [other, f"{value},{value}", f"{value},{other}", "[" * depth + value + "]" * depth]
    return (text[:start] + random.choice(random.choice([_VALUES, changed])) + text[end:]).encode("latin-1")


def _value_at(text: str, start: int) -> tuple[int, int] | None:
    try:
        return start, _DECODER.raw_decode(text, start)[1]
    except (RecursionError, ValueError):
        return None
