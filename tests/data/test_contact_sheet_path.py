"""`data.sheet` replaces only an earlier contact sheet."""

import resource

import pytest
from PIL import Image

from vidtune.errors import UserError
from vidtune.jobs import data


def inspect(jobs, sheet, *overrides):
    return data.run(jobs.config("wan_t2v", f"data.sheet={sheet}", *overrides))


@pytest.mark.parametrize("name", ["sheet.png", "sheet.jpg"])
def test_an_earlier_sheet_is_replaced(jobs, tmp_path, name):
    sizes = []
    for limit in (1, 3):
        inspect(jobs, tmp_path / name, f"data.inspect_limit={limit}")
        with Image.open(tmp_path / name) as sheet:
            sizes.append(sheet.size)
    # The first release drew sheets of these sizes too.
    assert sizes == [(1156, 170), (2312, 340)]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("photo.png", "is not a contact sheet that vidtune wrote"),
        ("same-size.png", "is not a contact sheet that vidtune wrote"),
        ("link.png", "is not a contact sheet that vidtune wrote"),
        ("photo.png/sheet.png", "cannot be written: Not a directory"),
    ],
)
def test_a_bad_place_is_refused_before_the_clips_are_read(jobs, tmp_path, capsys, name, message):
    Image.new("RGB", (64, 64), (32, 32, 32)).save(tmp_path / "photo.png")
    Image.new("RGB", (1156, 170), "red").save(tmp_path / "same-size.png")
    (tmp_path / "link.png").symlink_to("photo.png")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(UserError, match=message) as caught:
        inspect(jobs, tmp_path / name)
    assert "data.sheet" in str(caught.value) and "Source" not in capsys.readouterr().out
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_a_sheet_that_does_not_fit_names_its_key_and_keeps_the_earlier_one(jobs, tmp_path):
    sheet = tmp_path / "sheet.png"
    inspect(jobs, sheet, "data.inspect_limit=1")
    before, limits = sheet.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before), limits[1]))
    try:
        with pytest.raises(UserError, match=r"sheet\.png cannot be written: File too large.*data\.sheet"):
            inspect(jobs, sheet)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [sheet] and sheet.read_bytes() == before
