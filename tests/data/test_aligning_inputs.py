"""An input gets exactly its clip's frames and crop. The cards spell out their frame numbers, so any offset shows."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from harness import CARDS, write_clip
from layouts import dataset
from vidtune.config.schema import DataConfig
from vidtune.data import video
from vidtune.data.buckets import Buckets
from vidtune.data.cache import Memo
from vidtune.data.fingerprint import fingerprint_names, summarize_contents
from vidtune.data.inputs import read_input
from vidtune.data.items import Prober
from vidtune.data.order import SampleSpec, window_start
from vidtune.data.sources.entry import DatasetEntry, Span
from vidtune.data.sources.own_output import is_contact_sheet
from vidtune.data.store import Fetched, SampleStore
from vidtune.errors import UserError
from vidtune.jobs import compare_data
from vidtune.jobs import data as data_job
from vidtune.runs.claim import keep_data_conventions
from vidtune.runs.folder import Run
from vidtune.types import Geometry, Input

PLAIN = CARDS / "plain.mp4"  # 48 frames of 96x192 at 24 fps.
TAKES = {
    "control": Input("video", ""),
    "mask": Input("mask", ""),
    "reference": Input("images", "", count=2),
    "last_frame": Input("frame", ""),
}
# The row of the card that has the bits of its frame number.
BITS = video.Crop(0, 32, 192, 32)


class Encoder:
    """Only what decoding asks of a model."""

    random_condition, metadata_keys = False, ()


def probe(clip=PLAIN, fps=24, size=(24, 48), span=None, crop=None, **inputs):
    config = DataConfig(buckets=[[5, *size]], size=list(size), frames=5, fps=fps)
    files = {name: tuple(file) if isinstance(file, list) else (file,) for name, file in inputs.items()}
    prober = Prober(config, Buckets(config, Geometry(4, 8)), Memo(None), TAKES)
    return prober.probe(DatasetEntry(clip, span=span, crop=crop, inputs=files))


def windows(result):
    """The clips that the encoder is given, decoded together as they are when the cache is filled."""
    assert result.item, result.reason
    specs = [SampleSpec(result.item, number, window_start(result.item, number, 3), "") for number in range(3)]
    store = SampleStore(Encoder(), None, Memo(None), lambda _, reason: pytest.fail(reason))
    return [one.clip for one in store._decode_together([Fetched(spec, missing=["condition"]) for spec in specs])]


def numbers(frames):
    gray = np.asarray(frames, np.float32).reshape(*frames.shape[:3], -1).mean(axis=-1)
    height, width = gray.shape[1:]
    return np.packbits(gray[:, height // 2, width // 16 :: width // 8] > 128, axis=1)[:, 0].tolist()


def offsets(result, name="control"):
    """By how many frames the input is ahead of the clip, in any frame of any window."""
    pairs = (zip(numbers(clip.inputs[name]), numbers(clip.pixels), strict=True) for clip in windows(result))
    return {own - of_clip for own, of_clip in itertools.chain.from_iterable(pairs)}


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    """Writes the given frames of the card at half its size, as a video or, without a frame rate, as a folder."""
    folder, counter = tmp_path_factory.mktemp("cards"), itertools.count()
    frames = video.read(PLAIN, np.arange(48) / 24, (48, 96))

    def write(chosen, fps=24):
        path = folder / str(next(counter))
        if fps:
            video.write(path := path.with_suffix(".mp4"), frames[list(chosen)], fps)
            return path
        path.mkdir()
        for index, number in enumerate(chosen):
            Image.fromarray(frames[number]).save(path / f"{index}.png")
        return path

    return write


@pytest.mark.parametrize("planted", [0, 1])
@pytest.mark.parametrize("own_fps", [24, 30, None])
def test_a_control_has_its_clips_frames_and_a_planted_offset_shows(card, own_fps, planted):
    whole = card([(number + planted) % 48 for number in range(48)], own_fps)
    cut = card(range(13 + planted, 41 + planted), own_fps)
    for fps, crop in ((24, None), (16, BITS), (7, None), (30, BITS)):
        keys = {"fps": fps, "crop": crop, "size": (32, 192) if crop else (24, 48)}
        assert {offset % 48 for offset in offsets(probe(control=whole, **keys))} == {planted}
        for control in (whole, cut):
            assert offsets(probe(control=control, span=Span(13, 41, "frames"), **keys)) == {planted}


@pytest.mark.parametrize("name", ["vfr.mp4", "start_5s.mp4", "animated.gif", "rotate_90.mp4"])
def test_a_control_follows_the_frames_of_an_unusual_clip(card, name):
    facts = json.loads((CARDS / "expected.json").read_text())["files"][name]
    control = card(facts.get("card_numbers", range(48)))
    assert offsets(probe(CARDS / name, fps=10, control=control, mask=control)) == {0}


def test_a_folder_of_frames_may_have_a_video_as_its_control(card):
    result = probe(card(range(20), None), span=Span(3, 17, "frames"), control=card(range(3, 17), 30))
    assert offsets(result) == {0}


def test_a_control_at_another_frame_rate_goes_by_time(card):
    assert offsets(probe(fps=12, control=card(range(0, 48, 2), 12))) == {0}
    assert offsets(probe(fps=12, span=Span(0.5, 1.5), control=card(range(12, 36, 2), 12))) == {0}
    # This control has as many frames as the range, and yet is the whole file.
    assert offsets(probe(fps=12, span=Span(0.5, 1.5), control=card(range(0, 48, 2), 12))) == {0}
    assert offsets(probe(card(range(0, 48, 2), 12), fps=16, control=PLAIN)) == {0}


def test_every_kind_of_input_gets_the_clips_crop_from_another_resolution(tmp_path):
    def picture(scale):
        pixels = np.zeros((60 * scale, 100 * scale, 3), np.uint8)
        pixels[20 * scale : 30 * scale, 50 * scale : 65 * scale] = 255
        return pixels

    video.write(tmp_path / "clip.mp4", np.stack([picture(1)] * 5), 24)
    video.write(tmp_path / "large.mp4", np.stack([picture(3)] * 5), 24)
    Image.fromarray(picture(2)).save(still := tmp_path / "still.png")
    inputs = {"control": tmp_path / "large.mp4", "mask": still, "last_frame": still, "reference": [still, still]}
    clip, *_ = windows(probe(tmp_path / "clip.mp4", size=(32, 32), crop=video.Crop(37, 11, 41, 33), **inputs))
    white = clip.pixels[..., 0] > 128
    assert 0.1 < white.float().mean() < 0.2
    for seen in (clip.inputs["control"][..., 0], clip.inputs["mask"], clip.inputs["last_frame"][None, ..., 0]):
        assert ((seen > 128) != white).float().mean() < 0.005  # A shift by one pixel changes 0.02.
    assert [tuple(image.shape) for image in clip.inputs["reference"]] == [(120, 200, 3)] * 2


def test_an_input_that_does_not_fit_skips_its_clip(card, tmp_path):
    Image.new("L", (96, 96)).save(square := tmp_path / "square.png")
    reasons = {
        "47 frames at 24 fps and the clip has 48 frames at 24 fps": {"control": card(range(1, 48))},
        "23 frames at 12 fps": {"control": card(range(23), 12)},
        "with 24 in its range": {"mask": card(range(23)), "span": Span(0, 1)},
        "it has 1 frame and the clip has 48": {"control": CARDS / "one_frame.mp4"},
        "96x96 and the clip is 192x96, which is another aspect ratio": {"mask": square},
        "48 frames, and must be one image": {"last_frame": PLAIN},
        "this model takes 2": {"reference": square},
        "broken_html.mp4 is unusable: it is not a video": {"control": CARDS / "broken_html.mp4"},
        "gone.mp4 is unusable: it cannot be read": {"control": tmp_path / "gone.mp4"},
    }
    for reason, inputs in reasons.items():
        result = probe(**inputs)
        assert result.item is None
        assert reason in result.reason


SHAPE = np.zeros((32, 48), bool)
SHAPE[5:21, 9:31] = True


def palette_image(labels, colors):
    image = Image.fromarray(labels.astype(np.uint8))
    image.putpalette(colors)
    return image


def with_alpha(rgb, alpha):
    return Image.fromarray(np.dstack([np.broadcast_to(rgb, (*SHAPE.shape, 3)), alpha]).astype(np.uint8))


SAVED = {
    "gray.png": lambda: Image.fromarray(SHAPE * np.uint8(255)),
    "one-bit.png": lambda: Image.fromarray(SHAPE),
    "zero-one.png": lambda: Image.fromarray(SHAPE.astype(np.uint8)),
    "zero-one-16.png": lambda: Image.fromarray(SHAPE.astype(np.uint16)),
    "16-bit.png": lambda: Image.fromarray(SHAPE * np.uint16(65535)),
    "float.tiff": lambda: Image.fromarray(SHAPE.astype(np.float32)),
    "rgb.png": lambda: Image.fromarray(SHAPE * np.uint8(255)).convert("RGB"),
    "opaque.png": lambda: Image.fromarray(SHAPE * np.uint8(255)).convert("RGBA"),
    "blue.png": lambda: Image.fromarray(SHAPE[..., None] * np.uint8([0, 0, 255])),
    "davis.png": lambda: palette_image(SHAPE * (1 + (np.arange(48) > 20)), [0, 0, 0, 128, 0, 0, 0, 128, 0]),
    "white-first.png": lambda: palette_image(~SHAPE, [255, 255, 255, 0, 0, 0]),
    "cut-out.png": lambda: with_alpha(np.random.default_rng(0).integers(0, 256, (32, 48, 3)), SHAPE * 255),
    "black-stroke.png": lambda: with_alpha(0, SHAPE * 255),
    "clear-border.png": lambda: with_alpha(SHAPE[..., None] * 255, np.pad(np.full((30, 46), 255), 1)),
    "lossy.jpg": lambda: Image.fromarray(SHAPE * np.uint8(255)),
    "lossy.mp4": lambda: Image.fromarray(SHAPE * np.uint8(255)).convert("RGB"),
    "limited-range.mp4": lambda: Image.fromarray(np.where(SHAPE, 235, 16).astype(np.uint8)).convert("RGB"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_mask_is_the_same_however_it_was_saved(tmp_path, name):
    if name.endswith(".mp4"):
        video.write(tmp_path / name, np.stack([SAVED[name]()] * 2), 8)
    else:
        SAVED[name]().save(tmp_path / name, **({"quality": 90} if name.endswith(".jpg") else {}))
    mask = read_input("mask", [tmp_path / name], [0, 1 / 8], SHAPE.shape)
    assert torch.equal(mask, torch.from_numpy(SHAPE * np.uint8(255)).expand(2, -1, -1))


def test_a_soft_mask_keeps_its_grays(tmp_path):
    ramp = np.tile(np.arange(256, dtype=np.uint8), (8, 1))
    Image.fromarray(ramp).save(tmp_path / "ramp.png")
    assert np.array_equal(read_input("mask", [tmp_path / "ramp.png"], [0], ramp.shape)[0], ramp)


def controlled(root, controls=(1, 2)):
    """Copies of one clip, with a control and a loss mask each."""
    for number, seed in enumerate(controls):
        write_clip(root / "videos" / f"{number}.mp4", "a kite")
        write_clip(root / "control" / f"{number}.mp4", None, seed=seed)
        (root / "loss_mask").mkdir(exist_ok=True)
        Image.new("L", (32, 32), 255).save(root / "loss_mask" / f"{number}.png")
    return f"data.path={root}"


def keys_of(opened):
    """Each clip's cache key for each of its stages."""
    specs = [SampleSpec(item, 0, 0, "a kite") for item in opened.sources.map_datasets[0].usable_items()]
    return [{entry.stage: entry.key for entry in opened.store.holders([spec], 1)} for spec in specs]


@pytest.mark.slow
def test_an_input_is_in_the_key_of_the_stage_that_reads_it_and_in_the_fingerprint(jobs):
    root = jobs.folder / "set"
    path = controlled(root)

    def state(*overrides):
        opened = dataset(jobs, path, *overrides, miniature="wan_vace")
        listed = opened.sources.listed
        return keys_of(opened), summarize_contents(listed), fingerprint_names(listed), opened.sources

    def differing(first, second):
        return {stage for stage in first.keys() | second.keys() if first.get(stage) != second.get(stage)}

    (first, second), contents, names, sources = state()
    assert differing(first, second) == {"condition"}
    assert len(sources.examples(5)) == 2  # They are two samples, although they have one video.
    (bare, _), _, bare_names, _ = state("data.inputs.control=null", "data.inputs.loss_mask=null")
    assert differing(first, bare) == {"condition", "loss_mask"}
    assert "loss_mask" not in bare
    assert bare_names != names
    Image.new("L", (32, 32), 128).save(root / "loss_mask" / "0.png")
    (changed, same), changed_contents, *_ = state()
    assert (differing(first, changed), same) == ({"loss_mask"}, second)
    assert changed_contents != contents
    with pytest.raises(UserError, match=r"data.inputs.contol.*control"):
        state("data.inputs.contol=control")


@pytest.mark.slow
def test_a_finished_run_notices_a_changed_control(jobs, capsys):
    run = jobs.train("wan_vace", controlled(jobs.folder / "set"), "run.export=false", "train.steps=1")
    assert "control for 2, loss_mask for 2" in capsys.readouterr().out
    compare_data.run(run.config)
    assert capsys.readouterr().out == ""
    write_clip(jobs.folder / "set" / "control" / "1.mp4", None, seed=7)
    compare_data.run(run.config)
    assert "some files or captions differ" in capsys.readouterr().out


def test_a_run_from_before_named_inputs_does_not_begin_to_use_its_masks(jobs):
    run = Run(Path(shutil.copytree(CARDS.parents[1] / "stored_run" / "run", jobs.folder / "run")))
    stored = run.dir / "config.yaml"
    stored.write_text(stored.read_text().replace("\ndata:\n", "\ndata:\n  conventions: true\n"))
    for overrides, mask in (((), None), (("data.inputs.mask=masks",), "masks")):
        config = jobs.config("wan_t2v", *overrides)
        keep_data_conventions(run, config)
        assert config.data.inputs == {"mask": mask, "loss_mask": None}


def test_vidtune_data_shows_the_inputs(jobs, capsys):
    root, sheet = jobs.folder / "set", jobs.folder / "sheet.png"
    path = controlled(root, (1, 2, 3))
    video.write(root / "control" / "0.mp4", np.full((9, 32, 32, 3), (0, 0, 255), np.uint8), 8)
    Image.new("L", (32, 32)).save(root / "loss_mask" / "1.png")
    write_clip(root / "control" / "2.mp4", None, frames=8)
    first, _, short = data_job.run(jobs.config("wan_vace", path, f"data.sheet={sheet}"))["clips"]
    assert first["inputs"] == {"control": [f"{root}/control/0.mp4"], "loss_mask": [f"{root}/loss_mask/0.png"]}
    assert "it has 8 frames at 8 fps and the clip has 9" in short["skipped"]
    assert "1 of the masks on the contact sheet are all black" in capsys.readouterr().out
    pixels = np.asarray(Image.open(sheet))
    _, control, mask = pixels[len(pixels) // 6 :: len(pixels) // 3, 40].tolist()
    assert control == pytest.approx([0, 0, 255], abs=4)
    assert min(mask) > 170
    assert is_contact_sheet(sheet)
