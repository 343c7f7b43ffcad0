"""A model's inputs: the arrays and pictures that the command line names, or made-up ones."""

import difflib
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from netkiln.api.model import ArtifactModel, Model
from netkiln.base import dtypes
from netkiln.base.dtypes import Array
from netkiln.base.errors import InputError
from netkiln.cli.display import node_list, note
from netkiln.cli.parsing import Shapes
from netkiln.formats.arrays import UNNAMED, read_arrays, with_type
from netkiln.formats.kiln import TensorInfo
from netkiln.quant.pictures import PictureReader, Preprocessing, is_picture


class InputFiles(NamedTuple):
    """What follows `--input`, and how to read the pictures among it."""

    texts: Sequence[str]
    preprocessing: Preprocessing


NO_FILES = InputFiles((), Preprocessing())


def read_inputs(files: InputFiles, declared: Sequence[TensorInfo]) -> dict[str, Array]:
    """Each is an `.npz` or parameter file, `NAME=FILE`, or an `.npy` file or a picture for a model with one input."""
    names, arrays, others = [each.name for each in declared], dict[str, Array](), set[str]()
    required = [each.name for each in declared if not each.optional] or names
    for text in files.texts:
        name = max((each for each in names if text.startswith(f"{each}=")), key=len, default=None)
        if name is None and "=" in text and not os.path.exists(text):
            name = text.partition("=")[0]
        path = os.path.expanduser(text if name is None else text[len(name) + 1 :])
        found = {} if is_picture(path) else read_arrays(path)
        is_unnamed = is_picture(path) or (found.keys() == {UNNAMED} and UNNAMED not in names)
        if name is None and is_unnamed:
            if len(required) != 1:
                raise InputError(f"say which input '{path}' is, as in NAME={path}. The inputs are {', '.join(names)}.")
            name = required[0]
        if name is not None and is_picture(path):
            found = {name: _read_picture(path, name, declared, files.preprocessing)}
        elif name is not None:
            if name not in found and len(found) != 1:
                raise InputError(f"'{path}' has no array '{name}', only {', '.join(found) or 'none'}")
            found = {name: found[name] if name in found else next(iter(found.values()))}
        else:
            others |= found.keys() - names
            found = {key: array for key, array in found.items() if key in names}
        if twice := found.keys() & arrays.keys():
            raise InputError(f"input '{min(twice)}' is given twice")
        arrays.update(found)
    if others:
        _pass_over(sorted(others), [each for each in declared if each.name not in arrays])
    types = {each.name: each.dtype for each in declared}
    return {
        name: array if array.dtype.kind in "SU" else with_type(array, types.get(name)) for name, array in arrays.items()
    }


def _pass_over(others: Sequence[str], absent: Sequence[TensorInfo]) -> None:
    """Labels may lie beside the inputs. But a name that is close to an absent input's is taken for a misspelling."""
    for other in others:
        if close := difflib.get_close_matches(other, [each.name for each in absent], 1):
            raise InputError(f"the model has no input named '{other}'. Did you mean '{close[0]}'?")
    listing = node_list([f"'{other}'" for other in others])
    if missing := [f"'{each.name}'" for each in absent if not each.optional]:
        raise InputError(f"input {', '.join(missing)} is missing, and the model has no input named {listing}")
    note(f"Ignoring what is not an input of the model: {listing}")


def _read_picture(path: str, name: str, declared: Sequence[TensorInfo], preprocessing: Preprocessing) -> Array:
    by_name = {each.name: each for each in declared}
    if name not in by_name:
        raise InputError(f"the model has no input named '{name}'. The inputs are {', '.join(by_name)}.")
    reader = PictureReader(by_name[name], preprocessing, note)
    pixels = reader.read(path)
    note(str(reader))
    return pixels


def inputs_for(model: Model, files: InputFiles, shapes: Shapes) -> dict[str, Array]:
    """The given inputs, or else made-up ones. The model has run on them once."""
    inputs = read_inputs(files, model.inputs) if files.texts else _example_inputs(model.inputs, shapes)
    try:
        model.run(inputs)
    except InputError as error:
        hint = "\nThe inputs were made up. Give their sizes with --shape, or real ones with --input."
        raise InputError(f"{error}{'' if files.texts else hint}") from None
    return inputs


def tensors_for(model: Model, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """As the model's code takes them, with numbers for strings."""
    edges = (model if isinstance(model, ArtifactModel) else model._compiled_for(inputs))._edges
    return edges.numbered(inputs, {}) if edges else dict(inputs)


def _example_inputs(declared: Sequence[TensorInfo], shapes: Shapes) -> dict[str, Array]:
    """Seeded noise. Integers are 0 or 1, which suit token ids and masks alike. Free sizes get usual values."""
    if unknown := shapes.keys() - {each.name for each in declared}:
        raise InputError(f"the model has no input '{min(unknown)}'")
    sizes: dict[int | str, int] = {}
    for each in declared:
        given = zip(each.shape, shapes.get(each.name, ()), strict=False)
        sizes.update((free, size) for free, size in given if isinstance(free, str) and isinstance(size, int))
    noise, arrays = np.random.default_rng(0), {}
    for name, dtype, shape, optional in declared:
        if optional:
            continue
        shape = shapes.get(name, shape)
        if "..." in shape:
            raise InputError(f"the model does not state the rank of input '{name}'. Give --shape or --input.")
        usual = [1, *[224 if len(shape) == 4 and 3 in shape else 32] * len(shape)]
        fixed = [size if isinstance(size, int) else sizes.setdefault(size, usual[n]) for n, size in enumerate(shape)]
        values = noise.standard_normal(fixed, np.float32) if dtypes.is_float(dtype) else noise.random(fixed) < 0.9
        arrays[name] = np.full(fixed, "", object) if dtype.hasobject else np.asarray(values).astype(dtype)
    return arrays
