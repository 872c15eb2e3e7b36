"""The video reader and writer, checked on test cards whose pixels spell out their frame number and true colours."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from vidtune.data.video import MEDIA_SUFFIXES, Blob, UnusableVideo, VideoInfo, probe, read, write

CARDS = Path(__file__).parent / "cards"
EXPECTED = json.loads((CARDS / "expected.json").read_text())
USABLE = {name: facts for name, facts in EXPECTED["files"].items() if facts["usable"]}
PATCHES = np.array(EXPECTED["card"]["row2_patches"])
SIZE = (96, 192)
SMALL = (24, 48)
EVERY_FRAME = np.arange(48) / 24


def cells(clip):
    """The mean colour of the middle of each cell, as [frame, row, column, channel]."""
    frames, height, width, _ = clip.shape
    grid = clip.reshape(frames, 3, height // 3, 8, width // 8, 3)
    rows, columns = (slice(round(0.35 * side), round(0.65 * side)) for side in (height // 3, width // 8))
    return grid[:, :, rows, :, columns].mean(axis=(2, 4))


def numbers(clip):
    return np.packbits(cells(clip)[:, 1].mean(axis=-1) > 128, axis=1)[:, 0].tolist()


def cards_of(name):
    return USABLE[name].get("card_numbers", list(range(48)))


def on_display(name, times):
    cards = cards_of(name)
    return [max(card for card in cards if (card - cards[0]) / 24 <= time + 1e-9) for time in times]


def encode(path, clip, codec, rate=24, pix_fmt="yuv420p", matrix=None, **options):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.height, stream.width = clip.shape[1:3]
        stream.pix_fmt = pix_fmt
        if matrix:
            stream.set_display_matrix(matrix)
        for pixels in clip:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgba" if clip.shape[3] == 4 else "rgb24")))
        container.mux(stream.encode(None))
    return path


def remux(name, path, edit=lambda packets: packets):
    with av.open(CARDS / name) as source, av.open(path, "w") as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        for packet in edit([packet for packet in source.demux(video=0) if packet.size]):
            packet.stream = stream
            container.mux(packet)
    return path


@pytest.fixture(scope="module")
def card():
    return read(CARDS / "plain.mp4", EVERY_FRAME, SIZE)


@pytest.mark.parametrize("name", USABLE)
def test_probe_reports_the_video_as_displayed(name):
    facts, info = USABLE[name], probe(CARDS / name)
    assert Path(name).suffix in MEDIA_SUFFIXES
    assert [info.width, info.height] == facts["displayed_size"]
    assert info.frames == facts["frames"]
    assert info.duration == pytest.approx(facts.get("duration", 1 / 24))
    assert VideoInfo(**json.loads(json.dumps(dataclasses.asdict(info)))) == info


@pytest.mark.parametrize("name", USABLE)
def test_every_frame_arrives_upright_and_in_true_colour(name):
    facts, cards = USABLE[name], cards_of(name)
    clip = read(CARDS / name, [(card - cards[0]) / 24 for card in cards], SIZE)
    assert clip.shape == (len(cards), *SIZE, 3) and clip.dtype == np.uint8 and clip.flags.c_contiguous
    assert numbers(clip) == cards
    colours = cells(clip)
    assert np.abs(colours[:, 2] - PATCHES).max() <= facts["patch_tolerance"]
    assert np.abs(colours[:, 0, 0] - (255, 0, 0)).max() < 40
    assert np.abs(colours[:, 0, 4:] - (0 if "transparent_box" in facts else 96)).max() <= facts["patch_tolerance"]


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in USABLE
        if not name.startswith(("bt", "rotate", "sar", "odd", "one")) and USABLE[name]["frames"] > 1
    ],
)
def test_a_window_can_start_at_any_frame(name):
    for start in range(round(USABLE[name]["duration"] * 24) - 2):
        times = (start + np.arange(3)) / 24
        assert numbers(read(CARDS / name, times, SMALL)) == on_display(name, times)


@pytest.mark.parametrize("fps", [5, 16, 30, 60])
@pytest.mark.parametrize(
    "name", ["animated.gif", "bframes.avi", "bframes.ts", "bframes_open_gop_hevc.mp4", "no_count.mkv", "vfr.mp4"]
)
def test_resampling_picks_the_frame_on_display(name, fps):
    times = np.arange(fps // 3, 2 * fps) / fps
    assert numbers(read(CARDS / name, times, SMALL)) == on_display(name, times)


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [
        ("a.mkv", "libx264", Fraction(30000, 1001)),
        ("a.mkv", "libx264", 120),
        ("a.webm", "libvpx", Fraction(24000, 1001)),
        ("a.flv", "libx264", 30),
        ("a.wmv", "wmv2", 30),
        ("a.avi", "mpeg4", 25),
        ("a.mpg", "mpeg2video", 25),
        ("a.m2v", "mpeg2video", 25),
        ("a.m2ts", "mpeg2video", 25),
        ("a.h264", "libx264", 30),
        ("a.gif", "gif", 15),
        ("a.gif", "gif", 30),
    ],
)
def test_a_steady_rate_gives_every_frame_once(tmp_path, card, name, codec, rate):
    options = {"bf": "2"} if codec.startswith("mpeg") else {}
    path = encode(tmp_path / name, card, codec, rate, "rgb8" if codec == "gif" else "yuv420p", g="12", **options)
    info = probe(path)
    assert (info.frames, info.fps) == (48, pytest.approx(float(rate), rel=0.005))
    for fps in (float(rate), info.fps):
        for start in (0, 11, 25, 47):
            assert numbers(read(path, np.arange(start, 48) / fps, SMALL)) == list(range(start, 48))


def test_a_recording_that_starts_between_keyframes_starts_at_its_first_whole_frame(tmp_path):
    path = remux("bframes_open_gop.mp4", tmp_path / "late.mkv", lambda packets: packets[3:])
    assert probe(path).frames == 36
    assert numbers(read(path, EVERY_FRAME[:36], SMALL)) == list(range(12, 48))


def test_timestamps_that_only_number_the_packets_do_not_reorder_frames(tmp_path):
    path = remux("bframes.avi", tmp_path / "remuxed.mp4")
    assert numbers(read(path, EVERY_FRAME[13:40], SMALL)) == list(range(13, 40))


def test_joined_recordings_play_one_after_the_other(tmp_path):
    path = tmp_path / "joined.ts"
    path.write_bytes((CARDS / "bframes.ts").read_bytes() * 2)
    assert numbers(read(path, np.arange(46, 50) / 24, SMALL)) == [46, 47, 0, 1]


def test_the_best_of_several_streams_is_read(tmp_path):
    with av.open(tmp_path / "two.mp4", "w") as container:
        streams = [container.add_stream("libx264", rate=24, width=side, height=side) for side in (32, 64)]
        streams[1].disposition = av.stream.Disposition.default
        for stream, level in zip(streams, (0, 200), strict=True):
            frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), level, np.uint8), "rgb24")
            container.mux(stream.encode(frame) + stream.encode(None))
    assert probe(tmp_path / "two.mp4").width == 64
    assert read(tmp_path / "two.mp4", [0], (8, 8)).mean() == pytest.approx(200, abs=2)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_mirrored_quarter_turn_is_undone(tmp_path, card, sign):
    stored = np.ascontiguousarray(card[:2, ::sign, ::sign].swapaxes(1, 2))
    matrix = [0, sign << 16, 0, sign << 16, 0, 0, 0, 0, 1 << 30]
    path = encode(tmp_path / "turned.mov", stored, "png", pix_fmt="rgb24", matrix=matrix)
    assert np.array_equal(read(path, EVERY_FRAME[:2], SIZE), card[:2])


@pytest.mark.parametrize("name", ["plain.mp4", "rotate_90.mp4", "sar_rotate_90.mp4", "mirrored.mp4"])
def test_the_picture_covers_the_size_and_is_cropped_about_its_centre(name):
    whole = read(CARDS / name, [1], (48, 96))
    assert np.array_equal(read(CARDS / name, [1], (48, 32)), whole[:, :, 32:64])
    assert np.array_equal(read(CARDS / name, [1], (16, 96)), whole[:, 16:32])


def test_a_big_reduction_does_not_alias(tmp_path):
    stripes = np.zeros((1, 700, 700, 3), np.uint8)
    stripes[:, :, ::3] = 255
    path = encode(tmp_path / "stripes.mov", stripes, "png", pix_fmt="rgb24")
    assert np.abs(read(path, [0], (32, 32))[:, :, 2:-2].astype(int) - 85).max() <= 2


def test_hidden_colour_does_not_bleed_into_edges(tmp_path):
    clip = np.full((1, 64, 64, 4), (0, 255, 0, 0), np.uint8)
    clip[:, :, :31] = (255, 0, 0, 128)
    picture = read(encode(tmp_path / "alpha.mov", clip, "png", pix_fmt="rgba"), [0], (16, 16))[0]
    assert picture[..., 1].max() <= 1
    assert picture[0, 0, 0] == pytest.approx(128, abs=1)


def test_threads_get_the_same_pixels():
    def clip_of(name):
        return read(CARDS / name, EVERY_FRAME[10:30], SMALL)

    names = ["bframes.ts", "hdr_pq.mp4", "alpha_vp9.webm", "bframes_open_gop.mp4"]
    with ThreadPoolExecutor(8) as pool:
        clips = list(pool.map(clip_of, names * 4))
    assert np.array_equal(clips, [clip_of(name) for name in names] * 4)


def test_a_replaced_file_is_measured_again(tmp_path):
    for name, frames in (("plain.mp4", 48), ("vfr.mp4", 31)):
        assert probe(shutil.copyfile(CARDS / name, tmp_path / "a.mp4")).frames == frames


def test_times_at_the_edges():
    path = CARDS / "plain.mp4"
    assert read(path, [], SMALL).shape == (0, *SMALL, 3)
    assert numbers(read(path, [0, 0, 2], SMALL)) == [0, 0, 47]
    with pytest.raises(UnusableVideo, match=r"lasts 2\.000 seconds"):
        read(path, [2.1], SMALL)
    for times in ([-1], [1, 0], [float("nan")]):
        with pytest.raises(ValueError, match="ascending"):
            read(path, times, SMALL)


def assert_unusable(path, reason):
    for attempt in (lambda: probe(path), lambda: read(path, [0], SMALL)):
        with pytest.raises(UnusableVideo, match=reason) as caught:
            attempt()
        assert path.name not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("broken_audio_only.mp4", "no video stream"),
        ("broken_audio_with_cover.mp4", "no video stream"),
        ("broken_empty.mp4", "empty"),
        ("broken_html.mp4", "not a video"),
        ("broken_truncated_faststart.mp4", "cut off after 23 of 48 frames"),
        ("broken_truncated_no_index.mp4", "incomplete"),
        ("absent.mp4", "does not exist"),
    ],
)
def test_a_broken_file_gives_its_reason(name, reason):
    assert_unusable(CARDS / name, reason)


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.flv"])
def test_half_a_download_is_refused(tmp_path, card, name):
    path = encode(tmp_path / name, card, "libx264", g="1")
    os.truncate(path, path.stat().st_size // 2)
    assert_unusable(path, "cut off")


def test_damage_spoils_only_the_clips_that_touch_it(tmp_path):
    with av.open(CARDS / "bframes.mp4") as container:
        keyframe = container.streams.video[0].index_entries[12]
        start, size = keyframe.pos, keyframe.size
    data = bytearray((CARDS / "bframes.mp4").read_bytes())
    data[start : start + size] = bytes(size)
    path = tmp_path / "damaged.mp4"
    path.write_bytes(data)
    assert numbers(read(path, EVERY_FRAME[36:], SMALL)) == list(range(36, 48))
    with pytest.raises(UnusableVideo):
        read(path, EVERY_FRAME[12:20], SMALL)


def test_a_pipe_or_folder_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    assert_unusable(tmp_path / "pipe.mp4", "not a regular file")
    assert_unusable(tmp_path, "not a regular file")


@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8", "list.ffconcat"])
@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
    ids=["concat", "playlist"],
)
def test_a_list_of_other_files_is_not_followed(tmp_path, name, text):
    shutil.copyfile(CARDS / "bframes.ts", tmp_path / "other.ts")
    (tmp_path / name).write_text(text)
    assert_unusable(tmp_path / name, "not a video")


@pytest.mark.parametrize("name", ["concat:other.mp4", "file:other.mp4", "%d.mp4"])
def test_a_name_is_only_a_name(tmp_path, monkeypatch, card, name):
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(CARDS / "plain.mp4", "other.mp4")
    write(Path(name), card[:3], 24)
    assert (probe(Path(name)).frames, probe(Path("other.mp4")).frames) == (3, 48)


@pytest.mark.parametrize(("width", "height"), [(20000, 1000), (12000, 12000), (6000, 96)])
def test_an_absurd_size_is_refused(tmp_path, width, height):
    data = bytearray((CARDS / "animated.gif").read_bytes())
    data[6:10] = width.to_bytes(2, "little") + height.to_bytes(2, "little")
    (tmp_path / "huge.gif").write_bytes(data)
    assert_unusable(tmp_path / "huge.gif", "over the limit")


@pytest.mark.parametrize("fps", [8, 24, 12.5, 30000 / 1001])
def test_a_written_clip_reads_back(tmp_path, card, fps):
    write(tmp_path / "a.mp4", card, fps)
    assert probe(tmp_path / "a.mp4") == VideoInfo(192, 96, 48, pytest.approx(48 / fps))
    clip = read(tmp_path / "a.mp4", np.arange(48) / fps, SIZE)
    assert np.abs(cells(clip) - cells(card)).max() <= 3
    with av.open(tmp_path / "a.mp4") as container:
        frame = next(container.decode(video=0))
    assert frame.format.name == "yuv420p"
    assert (frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc) == (1, 1, 1, 1)


@pytest.mark.parametrize("size", [(40, 72), (33, 47)])
def test_writing_is_repeatable(tmp_path, size):
    noise = np.random.default_rng(0).integers(0, 256, (17, *size, 3), np.uint8)[:, ::-1]
    paths = [tmp_path / f"{run}.mp4" for run in range(6)]
    for path in paths:
        write(path, noise, 16)
    assert len({path.read_bytes() for path in paths}) == 1
    assert probe(paths[0]) == VideoInfo(size[1], size[0], 17, 17 / 16)


def test_writing_refuses_what_is_not_a_clip(tmp_path, card):
    for frames, fps in ((card / 255, 24), (card[0], 24), (card[:0], 24), (card, 0)):
        with pytest.raises(ValueError, match="must be"):
            write(tmp_path / "a.mp4", frames, fps)


@pytest.mark.parametrize("name", ["bframes.ts", "rotate_90.mp4", "animated.webp", "exif_6.jpg"])
def test_bytes_in_memory_read_as_their_file_does(name):
    blob, times = Blob("any.mp4", (CARDS / name).read_bytes()), EVERY_FRAME[: USABLE[name]["frames"]][-5:]
    assert probe(blob) == probe(CARDS / name)
    assert np.array_equal(read(blob, times, SMALL), read(CARDS / name, times, SMALL))


def test_a_folder_of_frames_is_read_in_natural_order(tmp_path, card):
    for number in range(12):
        Image.fromarray(card[number]).save(tmp_path / f"{number + 1}.png")
    (tmp_path / "._1.png").write_text("a resource fork")
    assert probe(tmp_path) == VideoInfo(192, 96, 12, 12, timed=False)
    assert numbers(read(tmp_path, range(12), SIZE)) == list(range(12))
    os.truncate(tmp_path / "10.png", 200)
    with pytest.raises(UnusableVideo, match=r"frame 10\.png .* damaged"):
        read(tmp_path, range(12), SIZE)


def test_sixteen_bit_grey_keeps_its_level(tmp_path):
    Image.fromarray(np.full((24, 48), 100 * 257, np.uint16)).save(tmp_path / "grey.png")
    assert (read(tmp_path / "grey.png", [0], SMALL) == 100).all()


def test_an_absurd_still_is_refused(tmp_path):
    Image.new("1", (20000, 1000)).save(tmp_path / "huge.png")
    assert_unusable(tmp_path / "huge.png", "over the limit")


def test_the_package_does_not_import_torch():
    code = "import sys, vidtune.data.video; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
