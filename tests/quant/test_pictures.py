import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import netkiln as nk
from netkiln.formats.kiln import TensorInfo
from netkiln.quant.pictures import PictureReader, Preprocessing

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = PIXELS[..., 0]


def reader_for(shape, dtype="float32", on_note=print, **settings):
    return PictureReader(TensorInfo("x", np.dtype(dtype), shape, False), Preprocessing(**settings), on_note)


@pytest.fixture
def saved(tmp_path):
    def save(picture, name="picture.png", **options):
        (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(tmp_path / name, **options)
        return tmp_path / name

    return save


def pixels_of(path):
    return reader_for((6, 8, 3), "uint8").read(path)


def test_the_defaults_are_imagenets(saved):
    photo = Image.fromarray(PIXELS).resize((400, 300), Image.Resampling.BICUBIC)
    reader = reader_for(("batch", 3, "height", "width"))
    cropped = np.asarray(photo.resize((341, 256), Image.Resampling.BILINEAR))[16:240, 58:282]
    expected = (cropped / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    actual = reader.read(saved(photo))
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected.transpose(2, 0, 1)[None], atol=0.02)  # one step of 255
    assert all(part in str(reader) for part in ("RGB", "256", "224x224", "0.485,0.456,0.406"))


def test_layout_and_batch_follow_the_model(saved):
    path, plain = saved(PIXELS), {"mean": [0], "std": [1 / 255]}
    np.testing.assert_allclose(reader_for((2, 6, 8, 3), **plain).read(path), [PIXELS, PIXELS])
    np.testing.assert_allclose(reader_for((3, 6, 8), bgr=True, **plain).read(path), PIXELS.transpose(2, 0, 1)[::-1])
    np.testing.assert_allclose(reader_for((1, 1, 6, 8), **plain).read(saved(GREY)), GREY[None, None])


def test_a_size_squeezes_and_a_side_crops(saved):
    path = saved(PIXELS)
    assert reader_for((1, 3, "h", "w"), resize=(5, 20)).read(path).shape == (1, 3, 5, 20)
    np.testing.assert_array_equal(reader_for(("h", "w", 3), "uint8", resize=6).read(path), PIXELS[:, 1:7])


def test_a_wide_input_keeps_most_of_a_wide_picture(saved):
    ramp = np.tile(np.arange(256, dtype=np.uint8), (64, 1))
    row = reader_for((14, 56, 3), "uint8").read(saved(ramp))[0, :, 0]
    assert (row[0], row[-1]) == pytest.approx((18, 238), abs=1)


def test_grey_and_16_bit_grey(saved):
    for picture in (GREY, GREY.astype(np.uint16) * 257):
        np.testing.assert_array_equal(pixels_of(saved(picture)), np.dstack([GREY] * 3))


RAMP = np.linspace(0, 1, 48).reshape(6, 8)


def brightness_of(path, **settings):
    notes = []
    return reader_for((1, 1, 6, 8), on_note=notes.append, mean=[0], std=[1], **settings).read(path)[0, 0], notes


@pytest.mark.parametrize(
    ("dtype", "white", "name"),
    [
        ("uint16", 65535, "p.png"),
        ("uint16", 65535, "p.pgm"),
        (">u2", 65535, "p.tif"),
        ("int32", 65535, "p.tif"),
        ("int32", 255, "p.tif"),
        ("float32", 255, "p.tif"),
        ("float32", 1, "p.tif"),
    ],
)
def test_a_deep_picture_keeps_its_bits_and_its_range_is_stated(saved, dtype, white, name):
    values = (RAMP * white).astype(dtype)
    found, (note,) = brightness_of(saved(values, name))
    np.testing.assert_allclose(found, values / white, atol=1e-6)
    assert name in note
    assert f"from 0 to {white}." in note


@pytest.mark.parametrize("white", [1, 255])
def test_overshoot_does_not_change_the_range(saved, white):
    values = RAMP * 1.04 - 0.02
    found, _ = brightness_of(saved(np.float32(values * white), "p.tif"))
    np.testing.assert_allclose(found, values.clip(0, 1), atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "black", "white"), [("f4", -1, 1), ("f4", 0, 5), ("f4", 0, 4095), ("i4", -1000, 3000), ("i4", 0, 2**30)]
)
def test_an_unusual_range_must_be_given(saved, dtype, black, white):
    path = saved((black + RAMP * (white - black)).astype(dtype), "p.tif")
    with pytest.raises(nk.Error, match=rf"p\.tif' has values from {black} to .*--range"):
        brightness_of(path)
    np.testing.assert_allclose(brightness_of(path, range=(black, white))[0], RAMP, atol=1e-3)


def test_12_bits_in_16_are_doubted(saved):
    path = saved(np.uint16(RAMP * 4095))
    assert "all are dark" in brightness_of(path)[1][0]
    np.testing.assert_allclose(brightness_of(path, range=(0, 4095))[0], RAMP, atol=1e-3)
    assert "are clipped" in brightness_of(path, range=(0, 1023))[1][0]


def test_16_bit_colour_has_the_files_range(tmp_path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in np.dstack([RAMP * 16383] * 3))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 6, 16, 2, 0, 0, 0))
    (path := tmp_path / "p.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b"")
    )
    np.testing.assert_allclose(brightness_of(path)[0], RAMP / 4, atol=0.005)
    np.testing.assert_allclose(brightness_of(path, range=(0, 16383))[0], RAMP, atol=0.02)


def test_a_tiff_in_which_zero_is_white(saved):
    found, _ = brightness_of(saved(np.uint16(RAMP * 65535), "p.tif", tiffinfo={262: 0}))
    np.testing.assert_allclose(found, 1 - RAMP, atol=1e-4)


def test_nan_is_not_read_as_black(saved):
    with pytest.raises(nk.Error, match="NaN"):
        brightness_of(saved(np.float32(np.where(RAMP > 0.5, np.nan, RAMP)), "p.tif"))


def test_further_pages_are_named(saved):
    path = saved(GREY, "p.tif", save_all=True, append_images=[Image.fromarray(255 - GREY)])
    found, (note,) = brightness_of(path)
    np.testing.assert_allclose(found, GREY / 255, atol=1e-6)
    assert "only the first page" in note


def test_palettes_and_cmyk(saved):
    paletted = Image.fromarray(PIXELS).quantize(64)
    np.testing.assert_array_equal(pixels_of(saved(paletted, "p.gif")), np.asarray(paletted.convert("RGB")))
    np.testing.assert_array_equal(pixels_of(saved(Image.fromarray(PIXELS).convert("CMYK"), "p.tif")), PIXELS)


def test_what_is_transparent_is_white(saved):
    alpha = np.where(GREY > 128, 255, 0).astype(np.uint8)
    np.testing.assert_array_equal(pixels_of(saved(np.dstack([PIXELS, alpha]))), np.where(alpha[..., None], PIXELS, 255))


def test_a_rotated_picture_is_turned_upright(saved):
    exif = Image.Exif()
    exif[0x0112] = 6  # show it turned clockwise
    np.testing.assert_array_equal(pixels_of(saved(np.rot90(PIXELS), exif=exif)), PIXELS)


@pytest.mark.parametrize("kept", [0, 5, -40])
def test_a_damaged_picture_is_named(saved, kept):
    path = saved(PIXELS)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(nk.Error, match=r"picture\.png"):
        pixels_of(path)


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((1, 128), {}, "a picture needs"),
        ((1, 3, 6, 8), {"crop": (4, 4)}, "does not suit input 'x'"),
        ((1, 3, 6, 8), {"resize": 4}, "less than the crop"),
        ((1, 3, 6, 8), {"mean": [124, 116, 104]}, "by 255"),
        ((1, 3, 6, 8), {"mean": [0.5, 0.5]}, "each of 3 channels"),
        ((1, 3, 6, 8), {"std": [0]}, "above 0"),
        ((1, 3, 6, 8), {"dtype": "uint8", "std": [1]}, "no mean or std"),
        ((1, 3, "h", "w"), {"resize": 10**6}, "from 1 to 16384"),
    ],
)
def test_settings_that_cannot_work(saved, shape, settings, message):
    with pytest.raises(nk.Error, match=message):
        reader_for(shape, **settings).read(saved(PIXELS))
