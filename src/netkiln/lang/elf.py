"""Joins 64-bit little-endian ELF objects into one, as `ld -r` does. The fields are those of the System V ABI."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_HEADER = struct.Struct("<40sQ12sHH")  # of which these change: where the sections are, their count, and their names'
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = np.dtype([("offset", "<u8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
_SYMTAB, _STRTAB, _RELA = 2, 3, 4  # types of section
_RESERVED = 0xFF00  # from here on a symbol's section is no index
_HIDDEN = 2
_SYMBOLS, _NAMES = 1, 2  # the joined object's tables, which come first


class _Section(NamedTuple):
    name: int = 0
    type: int = 0
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 0
    entry_size: int = 0


class _Symbol(NamedTuple):
    name: int = 0
    info: int = 0  # the binding in the high four bits, where 0 is local
    visibility: int = 0
    section: int = 0  # 0 where it is undefined
    value: int = 0
    size: int = 0


def join(objects: Sequence[bytes]) -> bytes:
    """Each keeps its sections. Hidden symbols are resolved and become local, so that two results can meet in a link."""
    joined = _Joined()
    for code in objects:
        joined.add(code)
    return joined.file(objects[0])


class _Joined:
    def __init__(self) -> None:
        self.names = bytearray(b"\0.symtab\0.strtab\0")
        self.sections = [_Section(), _Section(1, _SYMTAB, link=_NAMES, alignment=8), _Section(9, _STRTAB, alignment=1)]
        self.contents = [b""] * len(self.sections)
        self.symbols: dict[object, _Symbol] = {None: _Symbol()}  # a shared one by its name
        self.keys: dict[int, list[object]] = {}  # for each section of relocations, those of its object's symbols

    def add(self, code: bytes) -> None:
        _, start, _, count, names_at = _HEADER.unpack_from(code)
        sections = [_Section(*_SECTION.unpack_from(code, start + n * _SECTION.size)) for n in range(count)]
        contents = [code[each.offset : each.offset + each.size] for each in sections]
        (table,) = (n for n, each in enumerate(sections) if each.type == _SYMTAB)
        assert sections[table].link == names_at, "LLVM keeps all names in one table"
        kept = [n for n in range(1, count) if n not in (table, names_at)]
        moved = {old: new for new, old in enumerate(kept, len(self.sections))}
        shift, keys = len(self.names), list[object]([None])
        self.names += contents[names_at]
        for symbol in map(_Symbol._make, _SYMBOL.iter_unpack(contents[table][_SYMBOL.size :])):
            name = contents[names_at][symbol.name : contents[names_at].index(0, symbol.name)]
            keys.append(name if symbol.info >> 4 else object())
            home = moved[symbol.section] if 0 < symbol.section < _RESERVED else symbol.section
            info = symbol.info & 15 if symbol.visibility == _HIDDEN else symbol.info
            if home or keys[-1] not in self.symbols:
                self.symbols[keys[-1]] = symbol._replace(name=symbol.name + shift, info=info, section=home)
        for old in kept:
            section = sections[old]._replace(name=sections[old].name + shift)
            if section.type == _RELA:
                section, self.keys[moved[old]] = section._replace(link=_SYMBOLS, info=moved[section.info]), keys
            self.sections.append(section)
            self.contents.append(contents[old])

    def file(self, model: bytes) -> bytes:
        """With the header of `model`."""
        order = sorted(self.symbols, key=lambda key: self.symbols[key].info >> 4)  # the local ones must come first
        numbers = {key: number for number, key in enumerate(order)}
        local_count = sum(each.info >> 4 == 0 for each in self.symbols.values())
        self.sections[_SYMBOLS] = self.sections[_SYMBOLS]._replace(info=local_count, entry_size=_SYMBOL.size)
        self.contents[_SYMBOLS] = b"".join(_SYMBOL.pack(*self.symbols[key]) for key in order)
        self.contents[_NAMES] = bytes(self.names)
        for place, keys in self.keys.items():
            relocations = np.frombuffer(self.contents[place], _RELOCATION).copy()
            relocations["symbol"] = np.array([numbers[key] for key in keys])[relocations["symbol"]]
            self.contents[place] = relocations.tobytes()
        body, headers = bytearray(_HEADER.size), [_SECTION.pack(*self.sections[0])]
        for each, data in zip(self.sections[1:], self.contents[1:], strict=True):
            body += bytes(-len(body) % max(each.alignment, 1))
            headers.append(_SECTION.pack(*each._replace(offset=len(body), size=len(data))))
            body += data
        body += bytes(-len(body) % 8)
        before, _, between, _, _ = _HEADER.unpack_from(model)
        _HEADER.pack_into(body, 0, before, len(body), between, len(headers), _NAMES)
        return b"".join([body, *headers])
