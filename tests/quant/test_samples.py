import os

import numpy as np
import pytest
from PIL import Image

import netkiln as nk
from netkiln.formats.kiln import TensorInfo
from netkiln.quant.samples import SampleFiles

PICTURE = [TensorInfo("x", np.dtype("float32"), ("batch", 3, 4, 4), False)]
TEXT = [TensorInfo(name, np.dtype("int64"), (1, "length"), False) for name in ("ids", "mask")]


def test_arrays_and_pictures_are_found_and_the_rest_is_left(tmp_path):
    (tmp_path / "cats").mkdir()
    np.save(tmp_path / "a.npy", np.ones((3, 4, 4)))
    np.savez(tmp_path / "b.npz", x=np.ones((2, 3, 4, 4), np.float32), label=7)
    Image.new("L", (9, 5)).save(tmp_path / "cats" / "c.JPG")
    for stray in ("labels.txt", "._c.JPG", ".DS_Store"):
        (tmp_path / stray).write_text("no sample")
    files = SampleFiles(tmp_path, PICTURE)
    assert (len(files), files.strays) == (3, [tmp_path / "labels.txt"])
    assert [(label, list(sample), sample["x"].dtype, sample["x"].shape) for label, sample in files] == [
        (str(tmp_path / name), ["x"], np.float32, (batch, 3, 4, 4))
        for name, batch in (("a.npy", 1), ("b.npz", 2), ("cats/c.JPG", 1))
    ]


def test_links_are_followed_and_what_is_passed_over_is_named(tmp_path):
    for name in ("samples/own/a.npy", "elsewhere/b.npy", "beside/c.npy", "samples/.hidden/d.npy"):
        (tmp_path / name).parent.mkdir(parents=True)
        np.save(tmp_path / name, np.ones((3, 4, 4)))
    top = tmp_path / "samples"
    links = {"linked": "../elsewhere", "linked/back": "../samples", "own/up": "../..", "alias": "own"}
    links |= {"a.npy": "own/a.npy", "gone.npy": "nothing", "itself": "itself"}
    for name, target in links.items():
        (top / name).symlink_to(target)
    os.mkfifo(top / "pipe.npy")
    files = SampleFiles(top, PICTURE)
    assert [label for label, _ in files] == [str(top / "linked/b.npy"), str(top / "own/a.npy")]
    assert {what: {str(path.relative_to(top)) for path in paths} for what, paths in files.passed_over.items()} == {
        "what is hidden": {".hidden"},
        "what is reached twice": {"a.npy", "alias"},
        "links that lead nowhere": {"gone.npy", "itself"},
        "links that lead back to a folder above them": {"linked/back", "own/up"},
        "pipes, sockets and devices": {"pipe.npy"},
    }


def test_one_file_with_narrower_integers(tmp_path):
    np.savez(tmp_path / "a.npz", ids=np.arange(5, dtype=np.int32), mask=np.ones(5, bool))
    ((_, sample),) = SampleFiles(tmp_path / "a.npz", TEXT)
    assert [(array.dtype, array.shape) for array in sample.values()] == [(np.int64, (1, 5))] * 2


def test_no_samples(tmp_path):
    with pytest.raises(nk.Error, match=r"cannot read .*missing"):
        SampleFiles(tmp_path / "missing", PICTURE)
    (tmp_path / "photo.heic").write_text("?")
    with pytest.raises(nk.Error, match=r"holds no samples.*photo\.heic"):
        SampleFiles(tmp_path, PICTURE)


@pytest.mark.parametrize(
    ("declared", "arrays", "message"),
    [
        (PICTURE, {"x": np.zeros((1, 4, 4, 3))}, "has shape"),
        (PICTURE, {"x": np.full((1, 3, 4, 4), np.nan)}, "holds NaN"),
        (PICTURE, {"x": np.zeros((1, 3, 4, 4), np.uint8)}, "has type uint8"),
        (TEXT, {"ids": [[1]], "masks": [[1]]}, "Did you mean 'mask'"),
        (TEXT, {"arr_0": [[1]]}, "gives one input"),
    ],
)
def test_a_bad_sample_is_named(tmp_path, declared, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(nk.Error, match=rf"bad\.npz.*{message}"):
        list(SampleFiles(tmp_path, declared))
