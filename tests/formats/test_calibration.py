import json
from dataclasses import replace
from pathlib import Path

import pytest

import netkiln as nk
from netkiln.formats import calibration
from netkiln.formats.calibration import Activation, Calibration, Layer

STORED = Path(__file__).parent / "stored" / "version1.calibration.json"
EXAMPLE = Calibration(
    "ifmr",
    100,
    {
        "words": Layer("00112233aabbccdd", 0.007),
        "stem [1, 2] é": Layer(
            "0123456789abcdef", 0.014, "", Activation("static", 0.02, 3, (1.0, 0.5), True), (1e-5, -2.0)
        ),
        "head": Layer("fedcba9876543210", 0.02, "", Activation("dynamic-offset")),
        "attention": Layer("", kept_in_float="it has no constant weights"),
    },
)
WITH_HEADROOM = replace(EXAMPLE, layers={**EXAMPLE.layers, "head": replace(EXAMPLE.layers["head"], headroom=True)})


def test_a_file_holds_exactly_what_was_written(tmp_path):
    calibration.write(WITH_HEADROOM, tmp_path / "c.json")
    assert calibration.read(tmp_path / "c.json") == WITH_HEADROOM
    assert '"channel_scales": [1.0,0.5]' in (tmp_path / "c.json").read_text()


def test_each_version_still_reads():
    assert calibration.read(STORED) == EXAMPLE
    assert calibration.read(STORED.with_name("version2.calibration.json")) == WITH_HEADROOM


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_windows_editor_does_no_harm(tmp_path, encoding):
    (tmp_path / "c.json").write_text(STORED.read_text(), encoding, newline="\r\n")
    assert calibration.read(tmp_path / "c.json") == EXAMPLE


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "version 3, but this netkiln reads up to 2"),
        ('"netkiln calibration"', '"other"', "is not a calibration file"),
        ('"samples": 100,', '"samples": 100', r"not valid JSON \(line 6"),
        ('"layers"', '"layer"', "'layers' is missing"),
        ('"zero_point": 3', '"zero_point": 300', "in layer 'stem.*from 0 to 255"),
        ('"scale": 0.02', '"scale": 0', "'scale' takes numbers"),
        ('"scale": 0.02', '"scale": NaN', "'scale' takes numbers"),
        ("[1.0,0.5]", '[1.0,"x"]', "'channel_scales' takes numbers"),
        ('"static"', '"fast"', "'mode' must be one of"),
    ],
)
def test_a_damaged_file_is_explained(tmp_path, old, new, message):
    (tmp_path / "c.json").write_text(STORED.read_text().replace(old, new))
    with pytest.raises(nk.Error, match=message):
        calibration.read(tmp_path / "c.json")


@pytest.mark.parametrize("contents", [b"", b"\xff\x00\x81", b"[" * 100_000, json.dumps([1]).encode()], ids=len)
def test_another_kind_of_file_is_refused(tmp_path, contents):
    (tmp_path / "c.json").write_bytes(contents)
    with pytest.raises(nk.Error, match=r"c\.json"):
        calibration.read(tmp_path / "c.json")
