"""Arrays from `.npy`, `.npz` and parameter files."""

import numpy as np

from netkiln.base.dtypes import Array, DType
from netkiln.base.errors import FileError
from netkiln.base.files import PathLike, reading
from netkiln.formats import params

UNNAMED = "arr_0"  # what NumPy calls an array that was saved without a name


def read_arrays(path: PathLike) -> dict[str, Array]:
    with reading(path) as file:
        start = file.read(8)
        file.seek(0)
        if params.starts_like_params(start):
            return params.read(file, f"'{path}'")
        if not start.startswith((b"\x93NUMPY", b"PK")):
            raise FileError(
                f"'{path}' is neither an .npy nor an .npz file, nor a parameter file. "
                "Save arrays with numpy.save or numpy.savez."
            )
        try:
            loaded = np.load(file, allow_pickle=False)
            arrays = {UNNAMED: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except Exception as error:  # NumPy and zipfile raise a dozen kinds over a damaged header or member
            raise FileError(f"'{path}' cannot be read as arrays of numbers: {error}") from None
    if others := [name for name, array in arrays.items() if not isinstance(array, np.ndarray)]:
        raise FileError(f"'{path}' holds '{others[0]}', which is not an array")
    return arrays


def with_type(array: Array, dtype: DType | None) -> Array:
    """NumPy's files hold bfloat16 and its kin as bare bytes."""
    is_bare = array.dtype.kind == "V" and not array.dtype.names
    return array.view(dtype) if dtype is not None and is_bare and array.itemsize == dtype.itemsize else array
