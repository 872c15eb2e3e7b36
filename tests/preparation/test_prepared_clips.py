"""What `vidtune prepare` finds in footage: cuts, bars, faults and copies."""

import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageFilter

from footage import Workspace, frame_ranges, shot, shots, with_bars, with_flash
from vidtune.data import video
from vidtune.data.sources.entry import Span
from vidtune.data.spans import locate
from vidtune.preparation import clips, scan
from vidtune.preparation.duplicates import connected_groups, similar_pairs

CARDS = Path(__file__).parents[1] / "data" / "cards"


@pytest.fixture
def work(tmp_path):
    return Workspace(tmp_path)


def encode(path, frames, codec="libx264", rotation=0, stamps=None, **options):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=24, options=options)
        stream.height, stream.width = frames.shape[1:3]
        if rotation:
            stream.set_display_rotation(rotation)
        if stamps is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts = number if stamps is None else int(stamps[number])
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def blurred(frames, radius):
    return np.stack([Image.fromarray(frame).filter(ImageFilter.GaussianBlur(radius)) for frame in frames])


@pytest.mark.parametrize("brightness", [1, 0.25])
def test_shots_become_rows_whose_ranges_are_exactly_their_frames(work, brightness):
    frames = with_flash(shots(31, 7, 34, seed=11), 50) * brightness
    path = work.add("reel.mp4", frames.astype(np.uint8), fps=30000 / 1001)
    before = path.read_bytes()
    rows = work.prepare()
    boundaries = video.frame_boundaries(path)
    found = [locate(Span(row["start"], row["end"]), boundaries) for row in rows]
    assert [(excerpt.start, excerpt.frames) for excerpt in found] == [
        (0, 31),
        (boundaries[31], 7),
        (boundaries[38], 34),
    ]
    assert [list(row["flags"]) for row in rows] == [[], ["short"], []]
    assert {row["video"] for row in rows} == {"../raw/reel.mp4"} and not any("crop" in row for row in rows)
    assert list(work.raw.iterdir()) == [path] and path.read_bytes() == before


def test_a_cut_in_a_video_of_uneven_rate_has_the_time_of_its_frame(work):
    stamps = np.cumsum([0, *[40] * 10, *[130] * 19])
    encode(work.raw / "phone.mkv", shots(17, 13, seed=12), stamps=stamps)
    assert [row["start"] for row in work.prepare()] == [0, stamps[17] / 1000]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reel.mp4", "reel.ts", "reel.avi"])
def test_segments_and_blocks_change_no_cut(work, monkeypatch, name):
    monkeypatch.setattr(scan, "_SEGMENT_FRAMES", 20)
    monkeypatch.setattr(clips, "_BLOCK_FRAMES", 40)
    frames = with_flash(shots(40, 21, 18, 5, 66, seed=13), 119, (1, 1))
    encode(work.raw / name, frames, **{"x264-params": "keyint=20:scenecut=0:open-gop=1"})
    assert frame_ranges(work.prepare()) == [(0, 40), (40, 61), (61, 79), (79, 84), (84, 150)]


def test_a_long_shot_gives_clips_in_proportion_to_its_length(work):
    work.add("reel.mp4", shots(15, 16, 51, seed=14), fps=8)
    rows = work.prepare("--clip-seconds", "1")
    ranges = frame_ranges(rows, 8)
    assert ranges[:3] == [(0, 15), (15, 23), (23, 31)] and ranges[-1][1] == 82
    assert sorted(end - start for start, end in ranges[3:]) == [8, 8, 8, 9, 9, 9]


@pytest.mark.parametrize(("rows", "columns"), [(13, 0), (0, 70), (10, 22)])
def test_bars_are_recorded_as_a_crop(work, rows, columns):
    work.add("boxed.mp4", with_bars(shot(15, 16), rows, columns))
    assert work.prepare()[0]["crop"] == {"x": columns, "y": rows, "width": 128, "height": 72}


def test_the_crop_of_a_rotated_video_is_in_displayed_pixels(work):
    encode(work.raw / "phone.mp4", with_bars(shot(16, 16), rows=14), rotation=90)
    assert work.prepare()[0]["crop"] == {"x": 14, "y": 0, "width": 72, "height": 128}


def test_a_night_shot_is_cropped_only_if_its_video_has_bars(work):
    night = shot(17, 16)
    night[:, :30] = 0
    work.add("boxed.mp4", with_bars(np.concatenate([shot(18, 32), night]), rows=12))
    work.add("open.mp4", night)
    assert [row.get("crop", {}).get("y") for row in work.prepare()] == [12, 12, None]


def test_each_fault_gets_its_own_flag_and_sound_footage_gets_none(work):
    one_thing_moves = shot(24, 24, speed=0)
    for number, frame in enumerate(one_thing_moves):
        frame[30:36, 2 * number : 2 * number + 6] = 255
    soft_background = blurred(shot(25, 24), 4)
    soft_background[:, 20:52, 40:90] = shot(26, 24)[:, 20:52, 40:90]
    cases = {
        "black": (shot(20, 24) // 32, ["black"]),
        "blurred": (blurred(shot(21, 24), 3), ["blurred"]),
        "dark": (shot(22, 24) // 4, []),
        "frozen": (shot(23, 24, speed=0, grain=4), ["frozen"]),
        "one thing moves": (one_thing_moves, []),
        "small": (shot(27, 24, size=(32, 56)), ["enlarged"]),
        "soft background": (soft_background, []),
    }
    for name, (frames, _) in cases.items():
        work.add(f"{name}.mp4", frames)
    rows = {Path(row["video"]).stem: row for row in work.prepare()}
    assert {name: list(row["flags"]) for name, row in rows.items()} == {name: case[1] for name, case in cases.items()}
    assert "72×128 enlarges it 2.3 times" in rows["small"]["flags"]["enlarged"]
    assert rows["frozen"]["scores"]["motion"] < rows["dark"]["scores"]["motion"]


def test_files_that_share_a_shot_are_one_group_until_its_copy_is_deleted(work):
    shared = shot(30, 48)
    smaller = np.stack([Image.fromarray(frame).resize((96, 54)) for frame in shared[::2]])
    work.add("a.mp4", np.concatenate([shot(31, 25), shared]))
    work.add("b.mp4", with_bars(np.concatenate([smaller // 5 * 4, shot(32, 12, size=(54, 96))]), rows=9), fps=12)
    work.add("c.mp4", shot(33, 24))
    rows = work.prepare()
    assert [row.get("group") for row in rows] == [*["copies of ../raw/a.mp4"] * 4, None]
    assert [row["flags"] for row in rows if row["flags"]] == [
        {"duplicate": "It looks the same as ../raw/a.mp4 at 1.04 s."}
    ]

    rows[4]["group"] = "mine"
    work.write_rows(rows[:2] + rows[3:])
    assert [row.get("group") for row in work.prepare()] == [None, None, None, "mine"]


@pytest.mark.slow
def test_copies_are_found_among_many_hashes():
    random = np.random.default_rng(0)
    bits = random.random((20_000, 256)) < 0.5
    bits[-200:] = bits[:200] ^ (random.random((200, 256)) < 0.08)
    pairs = similar_pairs([np.packbits(row).tobytes().hex() for row in bits])
    assert pairs == [(number, 19_800 + number) for number in range(200)]
    assert connected_groups([(5, 6), (3, 4), (4, 6), (8, 9)]) == {3: 3, 4: 3, 5: 3, 6: 3, 8: 8, 9: 8}


def test_stills_and_frames_stay_whole_and_odd_files_are_named(work, capsys):
    Image.fromarray(with_bars(shot(40, 1), rows=9)[0]).save(work.raw / "photo.png")
    (work.raw / "frames").mkdir()
    for number, frame in enumerate(shot(41, 4, speed=3)):
        Image.fromarray(frame).save(work.raw / "frames" / f"{number}.png")
    for name in ("broken_html.mp4", "broken_empty.mp4"):
        shutil.copy(CARDS / name, work.raw)
    (work.raw / "camera.mxf").write_text("?")
    frames, photo = work.prepare()
    assert (frames["video"], frames["flags"], photo["flags"], photo["crop"]["y"]) == ("../raw/frames", {}, {}, 9)
    assert not {"start", "end"} & {*frames, *photo}
    printed = capsys.readouterr().out
    assert "broken_empty.mp4: it is empty" in printed and "camera.mxf" in printed
    assert "not a video" in work.summary["unusable"][str(work.raw / "broken_html.mp4")]


@pytest.mark.exhaustive
def test_every_kind_of_file_is_seen_as_a_player_shows_it(work):
    """The cards all show one picture, so any that is turned or decoded wrongly falls out of the group."""
    names = [path.name for path in CARDS.iterdir() if path.suffix != ".json" and not path.name.startswith("broken")]
    for number, name in enumerate(names):
        shutil.copy(CARDS / name, work.raw / f"{number}{Path(name).suffix}")
    rows = work.prepare()
    assert len(rows) == len(names) and len({row["group"] for row in rows}) == 1
