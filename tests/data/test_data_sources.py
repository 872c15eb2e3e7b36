"""Layouts, manifests as people save them, and what `vidtune data` says of them."""

import itertools
import json
import random
import shutil
import unicodedata
from collections import Counter

import pytest
from PIL import Image

import vidtune
from harness import CARDS, command, write_clip
from layouts import CAPTIONS, LAYOUTS, dataset, write_still
from vidtune import Geometry
from vidtune.config.schema import DataConfig
from vidtune.data.buckets import Buckets
from vidtune.data.sources import Decoder, open_source
from vidtune.denoiser.batch import MicroBatch
from vidtune.jobs import data as data_job


def listed(path, source="manifest", **keys):
    config = DataConfig(source, str(path), cache=False, **keys)
    return [(one.path.name, one.captions, one.problem) for one in open_source(config, Decoder(config.encoding)).entries]


def report(jobs, *overrides, miniature="wan_t2v"):
    return data_job.run(jobs.config(miniature, f"data.sheet={jobs.folder / 'sheet.png'}", *overrides))["clips"]


def draws(data, steps):
    return list(itertools.chain.from_iterable(data.order.steps(steps)))


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.slow
def test_each_layout_trains(jobs, tmp_path, name, monkeypatch):
    trained, terms = [], MicroBatch.terms
    monkeypatch.setattr(MicroBatch, "terms", lambda batch, *rest: trained.extend(batch.specs) or terms(batch, *rest))
    overrides = LAYOUTS[name](jobs.clips, tmp_path / "set")
    run = jobs.train("wan_t2v", *overrides, "train.condition_dropout=0", "run.export=false")
    assert run.result["skipped"] == {} and all(line["loss"] > 0 for line in run.metrics)
    pairs = {(draw.item.digest, draw.caption) for draw in trained}
    assert sorted(caption for _, caption in pairs) == sorted(CAPTIONS) and len(dict(pairs)) == 2


@pytest.mark.slow
def test_folders_of_frames_train_without_captions(jobs, tmp_path):
    for clip, number in itertools.product("ab", range(1, 7)):
        write_still(tmp_path / "set" / clip / f"{number}.jpg", number)
    overrides = (f"data.path={tmp_path / 'set'}", "run.export=false")
    clips = report(jobs, *overrides, miniature="svd_i2v")
    assert [(clip["frames"], clip["bucket"]) for clip in clips] == [(6, [4, 32, 32])] * 2
    assert jobs.train("svd_i2v", *overrides).result["status"] == "completed"


@pytest.mark.parametrize("miniature", ["wan_t2v", "cogvideox_t2v", "easyanimate_inpaint"])
@pytest.mark.slow
def test_stills_train_on_one_frame(jobs, tmp_path, miniature):
    write_still(tmp_path / "set" / "a.png")
    overrides = (f"data.path={tmp_path / 'set'}", "data.trigger=ohwx", "train.steps=1", "run.export=false")
    assert report(jobs, *overrides, miniature=miniature)[0]["bucket"] == [1, 32, 32]
    assert 0 < jobs.train(miniature, *overrides).metrics[0]["loss"] < 100


@pytest.mark.parametrize("miniature", ["svd_i2v", "cogvideox_i2v", "cogvideox_i2v_1_5", "wan_i2v", "wan_ti2v_image"])
def test_a_model_that_takes_no_stills_says_so(jobs, tmp_path, miniature):
    write_still(tmp_path / "set" / "a.png")
    assert "single frame" in report(jobs, f"data.path={tmp_path / 'set'}", miniature=miniature)[0]["skipped"]


CLEAN = 'video,caption\nclips/1.mp4,"Café, at night"\nclips/2.mp4,A kite\n'
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "semicolons": lambda text: text.replace(",", ";").replace("; at", ", at").replace('"', "").encode(),
    "tabs": lambda text: text.replace(",", "\t").replace("\t at", ", at").encode("utf-16"),
    "header case": lambda text: (text.partition("\n")[0].upper() + " \n" + text.partition("\n")[2]).encode(),
    "title": lambda text: f"My clips, 2024\n\n{text}".encode(),
    "separator hint": lambda text: f"sep=,\n{text}".encode(),
    "empty rows": lambda text: text.replace("\n", "\n,\n\n").encode(),
    "backslashes": lambda text: text.replace("/", "\\").encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("source", ["manifest", "webvid"])
def test_a_manifest_reads_the_same_however_it_was_saved(jobs, tmp_path, saved, source):
    shutil.copytree(jobs.clips, tmp_path / "clips")
    webvid = CLEAN.replace("video,caption", "videoid,name").replace("clips/", "").replace(".mp4", "")
    (tmp_path / "list.csv").write_bytes(SAVED[saved](webvid if source == "webvid" else CLEAN))
    assert listed(tmp_path / "list.csv", source) == [("1.mp4", ("Café, at night",), None), ("2.mp4", ("A kite",), None)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"video,caption\n1.mp4,one, two\n", "line 2.*double quotes"),
        ("a.csv", b'video,caption\n1.mp4,"open\n2.mp4,b\n', "line 2.*quote out of place"),
        ("a.csv", b"take,words\none,a\n", "take, words.*\n.*data.path_column"),
        ("a.csv", b"video,caption,caption\n1.mp4,a,b\n", "two columns named caption"),
        ("a.csv", "video,caption\n1.mp4,Воздушный змей\n".encode("cp1251"), "data.encoding"),
        ("a.csv", b"videoid,name\n1,one, two\n", "double quotes"),
        ("a.csv", b"", "empty"),
        ("a.jsonl", b'{"video": "1.mp4"}\n{"video": \n', "not valid JSON.*line 3"),
        ("a.parquet", b"PAR1", "not a whole Parquet"),
        ("a.pkl", b"\x80\x04N.", "not read as a manifest"),
        ("videos.txt", b"1.mp4\n2.mp4\n", "2 lines and prompts.txt has 1"),
    ],
)
def test_a_bad_manifest_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "prompts.txt").write_text("one\n\n")
    with pytest.raises(vidtune.UserError, match=message):
        listed(tmp_path / name)


def test_a_column_of_numbers_is_no_caption_and_a_spreadsheets_id_is_an_id(jobs, tmp_path):
    shutil.copy(jobs.clips / "1.mp4", tmp_path)
    (tmp_path / "a.csv").write_text("video,fps\n1.mp4,29.97\n")
    (tmp_path / "b.csv").write_text("videoid,name\n1.0,A kite\n")
    assert listed(tmp_path / "a.csv") + listed(tmp_path / "b.csv") == [
        ("1.mp4", (), None),
        ("1.mp4", ("A kite",), None),
    ]


@pytest.mark.slow
def test_what_a_folders_manifest_leaves_out_is_said(jobs, tmp_path, capsys):
    folder = shutil.copytree(jobs.clips, tmp_path / "set")
    (folder / "metadata.json").write_text('{"licence": "mine"}')
    assert len(report(jobs, f"data.path={folder}")) == 5 and "metadata.json is not used" in capsys.readouterr().out
    (folder / "metadata.json").write_text('[{"video": "0.mp4", "prompt": "A kite"}]')
    assert len(report(jobs, f"data.path={folder}")) == 1 and "4 videos are not in" in capsys.readouterr().out


def test_another_code_page_is_read_once_named(tmp_path):
    (tmp_path / "a.csv").write_bytes("video,caption\n1.mp4,Воздушный змей\n".encode("cp1251"))
    assert listed(tmp_path / "a.csv", encoding="cp1251")[0][1] == ("Воздушный змей",)


def test_rows_find_their_files_or_say_why_not(jobs, tmp_path):
    for name in (unicodedata.normalize("NFD", "café.MP4"), "a/1.mp4", "b/1.mp4"):
        write_clip(tmp_path / "set" / name, None)
    names = ["café.mp4", "D:\\data\\a\\1.mp4", "1.mp4", "gone.mp4", "http://127.0.0.1/a.mp4", "pipe:cat a.mp4", ""]
    rows = [{"video": name, "caption": "a"} for name in names] + [{"video": "a/1.mp4", "caption": "a" * 20_001}]
    (tmp_path / "list.json").write_text(json.dumps(rows))
    clips = report(jobs, "data=manifest", f"data.path={tmp_path / 'list.json'}", f"data.root={tmp_path / 'set'}")
    expected = [None, None, "could be", "does not exist", "URL", "URL", "names no file", "over the limit"]
    for clip, reason in zip(clips, expected, strict=True):
        assert reason in clip["skipped"] if reason else clip["bucket"]


@pytest.mark.slow
def test_webvid_is_found_by_its_root_and_expects_missing_videos(jobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WEBVID_ROOT", raising=False)
    with pytest.raises(vidtune.UserError, match=r"data/webvid does not exist. Expected a CSV.*\n.*WEBVID_ROOT"):
        data_job.run(vidtune.compose("data=webvid"))
    LAYOUTS["webvid_pages"](jobs.clips, tmp_path / "data" / "webvid")
    clips = data_job.run(vidtune.compose("data=webvid"))["clips"]
    assert Counter(clip["skipped"] for clip in clips) == {None: 2, "it was not downloaded": 20}
    LAYOUTS["webvid_flat"](jobs.clips, tmp_path / "flat")
    monkeypatch.setenv("WEBVID_ROOT", str(tmp_path / "flat"))
    assert [clip["caption"] for clip in data_job.run(vidtune.compose("data=webvid"))["clips"]] == CAPTIONS


def test_datasets_mix_by_weight_with_their_own_triggers_and_captions(jobs, tmp_path):
    write_clip(tmp_path / "own" / "a.mp4", None)
    (tmp_path / "own" / "captions.json").write_text(json.dumps({"a.mp4": ["one", "ohwx two"]}))
    mix = f"data.mix=[{{path:{jobs.clips}}},{{path:{tmp_path / 'own'},weight:3,trigger:ohwx}}]"
    drawn = draws(dataset(jobs, "data.path=null", mix, "train.condition_dropout=0"), 400)
    own = [draw.caption for draw in drawn if draw.dataset == 1]
    assert len(own) / len(drawn) == pytest.approx(0.75, abs=0.04) and set(own) == {"ohwx one", "ohwx two"}
    others = [draw.caption for draw in drawn if draw.dataset == 0]
    assert all(len(set(others[start : start + 5])) == 5 for start in range(0, 100, 5))


@pytest.mark.slow
def test_too_many_broken_clips_stop_the_run(jobs, tmp_path):
    write_clip(tmp_path / "set" / "good.mp4", "a")
    for name in "ab":
        (tmp_path / "set" / f"{name}.mp4").write_text("<html>")
    with pytest.raises(vidtune.UserError, match=r"2 of the 3 clips.*data.max_skipped=0.5"):
        dataset(jobs, f"data.path={tmp_path / 'set'}").describe()
    assert len(draws(dataset(jobs, f"data.path={tmp_path / 'set'}", "data.max_skipped=0.7"), 2)) == 4


@pytest.mark.slow
def test_truncated_captions_are_reported(jobs, tmp_path, capsys):
    write_clip(tmp_path / "set" / "a.mp4", "a kite " * 400)
    write_clip(tmp_path / "set" / "b.mp4", "a kite")
    for miniature in ("wan_t2v", "cogvideox_t2v", "easyanimate_t2v"):
        clips = report(jobs, f"data.path={tmp_path / 'set'}", miniature=miniature)
        assert [clip["truncated"] for clip in clips] == [True, False]
    dataset(jobs, f"data.path={tmp_path / 'set'}", "train.condition_dropout=0").precompute()
    assert "1 captions were truncated" in capsys.readouterr().out


def test_a_table_pasted_from_another_trainer_is_snapped(jobs, capsys):
    data = dataset(jobs, "data.buckets={0.57:[720.0,1260.0],1.0:[842,842]}", "data.frames=144")
    assert {(141, 592, 1024), (141, 848, 848)} <= set(data.sources.buckets.all)
    said = capsys.readouterr().out
    assert "[720, 1260] shrinks to" in said and "144×842×842 becomes 141×848×848" in said


def test_any_clip_long_enough_gets_a_legal_bucket_that_it_fills():
    chance = random.Random(1)
    for _ in range(200):
        geometry = Geometry(chance.choice([1, 4, 8]), chance.choice([16, 32]))
        table = [[chance.randint(1, 150), chance.randint(9, 999), chance.randint(9, 999)] for _ in range(4)]
        buckets = Buckets(DataConfig(size=[64, 64], frames=9, buckets=table), geometry)
        frames, shape = chance.randint(2, 200), (chance.randint(16, 2000), chance.randint(16, 2000))
        assert buckets.choose_still(*shape).frames == 1
        assert all(
            buckets.choose(*bucket).frames == bucket.frames
            for bucket in buckets.all
            if bucket.frames == buckets.shortest
        )
        if (bucket := buckets.choose(frames, *shape)) is None:
            assert frames < buckets.shortest
        else:
            assert bucket.frames <= frames and (bucket.frames - 1) % geometry.frame_step == 0
            assert bucket.height % geometry.size_multiple == bucket.width % geometry.size_multiple == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.caption_column=x"], "no effect with data=demo"),
        (["data=webdataset", "data.path=pipe:cat"], "Only data=webdataset reads URLs, over http"),
        (["data=folder", "data.mix=[{path:.,wieght:2}]"], "Did you mean weight"),
        (["data=folder", "data.mix=[{path:.,weight:0}]"], "above 0"),
        (["data.machines=2"], "without data.shards_out"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(overrides, message):
    with pytest.raises(vidtune.UserError, match=message):
        vidtune.compose(*overrides)


@pytest.mark.slow
def test_the_data_verb_needs_no_weights_and_prints_only_json(tmp_path):
    arguments = ("data", "--json", "model=wan14b", "data=folder", f"data.path={CARDS}", "data.size=[96,192]")
    done = command(*arguments, cwd=tmp_path, env={"HF_HOME": str(tmp_path / "hub")})
    clips = {clip["path"].rpartition("/")[2]: clip for clip in json.loads(done.stdout)["clips"]}
    expected = json.loads((CARDS / "expected.json").read_text())["files"]
    assert clips.keys() == expected.keys()
    for name, facts in expected.items():
        clip = clips[name]
        assert bool(clip["bucket"]) == facts["usable"] == (clip["skipped"] is None)
        if facts["usable"]:
            assert [clip["width"], clip["height"], clip["frames"]] == [*facts["displayed_size"], facts["frames"]]
    assert clips["plain.mp4"]["bucket"] == [21, 96, 192] and clips["still.webp"]["bucket"] == [1, 96, 192]
    assert "█" in done.stderr and Image.open(tmp_path / "outputs" / "contact-sheet.png").height > 1000
