"""The dataset configs of other trainers are read, or refused with a command that works."""

import json
import shlex

import pytest

import vidtune
from vidtune.config.schema import DataConfig
from vidtune.config.validate_data import datasets
from vidtune.data.sources import Decoder, open_source

MUSUBI = """[general]
resolution = [64, 32]
caption_extension = ".txt"
num_repeats = 2

[[datasets]]
video_directory = "./red"
cache_directory = "./red/cache"
target_frames = [1, 17]
num_repeats = 5

[[datasets]]
video_directory = "./blue"
frame_extraction = "full"
max_frames = 13
"""
DIFFUSION_PIPE = """resolutions = [32]
frame_buckets = [1, 17]

[[directory]]
path = 'red'
num_repeats = 0.5
caption_prefix = 'zq7, '

[[directory]]
path = 'blue'
"""


@pytest.fixture(autouse=True)
def _two_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "red" / "old").mkdir(parents=True)
    (tmp_path / "blue").mkdir()
    (tmp_path / "configs").mkdir()
    for name in ("red/a.mp4", "red/old/b.mp4", "blue/a.mp4", "blue/still.png"):
        (tmp_path / name).touch()
    for color in ("red", "blue"):
        (tmp_path / color / "a.txt").write_text(f"a {color} field")


def read(folder, name, text, **keys):
    (folder / name).write_text(text)
    listing = open_source(DataConfig("manifest", str(folder / name), cache=False, **keys), Decoder(None))
    assert list(listing.repeats or [1] * len(listing.entries)) == [entry.repeats for entry in listing.entries]
    rows = [(f"{one.path.parent.name}/{one.path.name}", *one.captions, one.repeats) for one in listing.entries]
    return rows, " ".join(listing.notices)


def test_musubi_tuners_config_is_read(tmp_path):
    rows, notices = read(tmp_path, "configs/musubi.toml", MUSUBI)
    assert rows == [("red/a.mp4", "a red field", 5), ("blue/a.mp4", "a blue field", 2)]
    assert "not used: resolution, cache_directory, target_frames, frame_extraction, max_frames." in notices
    assert '"data.size=[32,64]" data.frames=17' in notices
    assert [row[2] for row in read(tmp_path, "musubi.toml", MUSUBI, conventions=False)[0]] == [1, 1]


def test_musubi_tuners_images_and_jsonl_files_are_read(tmp_path):
    (tmp_path / "blue" / "still.cap").write_text("a still")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"video_path": "red/old/b.mp4", "caption": "an old field"}))
    text = "[[datasets]]\nimage_directory = 'blue'\ncaption_extension = '.cap'\n"
    text += "[[datasets]]\nvideo_jsonl_file = 'rows.jsonl'\nnum_repeats = 3\n"
    text += "[[datasets]]\nvideo_directory = 'red'\nnum_repeats = 0\n"
    rows, notices = read(tmp_path, "musubi.toml", text)
    assert rows == [("blue/still.png", "a still", 1), ("old/b.mp4", "an old field", 3)] and "is 0" in notices


def test_diffusion_pipes_config_is_read(tmp_path):
    rows, notices = read(tmp_path, "pipe.toml", DIFFUSION_PIPE)
    assert rows == [("red/a.mp4", "zq7, a red field", 0.5), ("blue/a.mp4", "a blue field", 1)]
    assert "1 files without a caption are left out" in notices and '"data.size=[32,32]" data.frames=17' in notices

    (tmp_path / "blue" / "captions.json").write_text(json.dumps({"a.mp4": ["one", "two"]}))
    text = "size_buckets = [[64, 32, 17]]\nskip_empty_caption = false\n[[directory]]\npath = 'blue'"
    rows, notices = read(tmp_path, "pipe.toml", text)
    assert rows == [("blue/a.mp4", "one", "two", 1), ("blue/still.png", 1)] and "data.buckets=[[17,32,64]]" in notices


def test_paths_are_found_beside_the_config_or_under_the_root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "configs")
    assert len(read(tmp_path, "pipe.toml", DIFFUSION_PIPE)[0]) == 2
    for path in ("/workspace/sets/red", "D:\\sets\\red"):
        text = f"[[directory]]\npath = '{path}'"
        with pytest.raises(vidtune.UserError, match=r"is not a folder.*data\.root"):
            read(tmp_path, "moved.toml", text)
        assert read(tmp_path, "moved.toml", text, root=str(tmp_path))[0] == [("red/a.mp4", "a red field", 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dataset = 'sets/kites.toml'\nepochs = 3", "data.path=sets/kites.toml"),
        ("[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'red'", "needs exactly one of video_directory"),
        ("[[directory]]\npath = 'red'\nnum_repeats = -1", "num_repeats = -1 must be a number"),
        ("[[directory]]\npath = 'red/old'", "set skip_empty_caption = false"),
        ("[[directory]]\npath = 'configs'", "holds no videos"),
        ('[[directory]]\npath = "C:\\Users"', "cannot be parsed.*single quotes"),
    ],
)
def test_a_config_that_cannot_be_read_says_why(tmp_path, text, message):
    with pytest.raises(vidtune.UserError, match=message):
        read(tmp_path, "set.toml", text)


SIMPLETUNER = [
    {"id": "red", "dataset_type": "video", "instance_data_dir": "red", "caption_strategy": "textfile", "repeats": 4},
    {"id": "blue", "instance_data_dir": "blue", "caption_strategy": "instanceprompt", "instance_prompt": "zq7's, 1"},
    {"id": "off", "instance_data_dir": "configs", "disabled": True},
    {"id": "text", "dataset_type": "text_embeds", "cache_dir": "cache"},
]
AI_TOOLKIT = "config:\n  process:\n  - trigger_word: zq7\n    datasets:\n    - {folder_path: red, caption_ext: txt}"


@pytest.mark.parametrize(
    ("name", "text", "wanted"),
    [
        ("backend.json", json.dumps(SIMPLETUNER), [("red", None, 10), ("blue", "zq7's, 1", 2)]),
        ("job.yaml", AI_TOOLKIT, [("red", "zq7", 1)]),
        ("training.json", json.dumps({"datasets": [{"data_root": "blue", "id_token": "ZQ"}]}), [("blue", "ZQ", 1)]),
    ],
    ids=["SimpleTuner", "ai-toolkit", "finetrainers"],
)
@pytest.mark.slow
def test_another_config_is_refused_with_the_command_that_works(tmp_path, name, text, wanted):
    with pytest.raises(vidtune.UserError, match="config, and not a list of clips") as refusal:
        read(tmp_path, name, text)
    found = datasets(vidtune.compose(*shlex.split(str(refusal.value).splitlines()[1])).data)
    assert [(data.path, data.trigger, weight) for data, weight in found] == [
        (str(tmp_path / folder), trigger, weight) for folder, trigger, weight in wanted
    ]
    assert all(len(open_source(data, Decoder(None)).entries) == 2 for data, _ in found)
