"""Text that is not Unicode stops a job until `data.encoding` names its code page, wherever that text is."""

import itertools
import shutil

import pytest

import vidtune
from layouts import write_tar
from vidtune.config.schema import DataConfig
from vidtune.data.sources import open_source
from vidtune.data.sources.entry import Listing
from vidtune.data.streams.members import sort_members
from vidtune.data.streams.tar import entries_of, read_samples
from vidtune.utils.text import Decoder

TEXTS = {"gbk": "a square on 红色", "shift_jis": "a kite 凧", "cp1252": "a café", "utf-16-le": "a kite"}
# For each place, the source that reads it, its file, and the text around the caption.
PLACES = {
    "caption": ("folder", "1.txt", "{}"),
    "sidecar": ("folder", "1.json", '{{"caption": "{}"}}'),
    "csv": ("manifest", "a.csv", "video,caption\n1.mp4,{}\n"),
    "jsonl": ("manifest", "a.jsonl", '{{"video": "1.mp4", "caption": "{}"}}'),
    "prompts": ("manifest", "prompts.txt", "{}\n"),
    "webvid": ("webvid", "a.csv", "videoid,name\n1,{}\n"),
    "ids": ("manifest", "a.csv", "videoid,caption,score\n1,{},5\n"),
    "tar": ("webdataset", "0.tar", "{}"),
}


def captions(config):
    decoder = Decoder(config.encoding)
    source = open_source(config, decoder)
    if isinstance(source, Listing):
        return [entry.captions for entry in source.entries]
    samples = list(read_samples(source.addresses[0], 0))
    members = {sample.name: sort_members((f".{name}" for name in sample.fields), config, {}) for sample in samples}
    return [entry.captions for sample in samples for entry in entries_of(sample, members[sample.name], config, decoder)]


@pytest.mark.parametrize(("place", "encoding"), [*zip(PLACES, itertools.cycle(TEXTS)), ("webvid", "utf-16-le")])
@pytest.mark.parametrize("conventions", [True, False])
def test_a_code_page_is_never_guessed(tmp_path, place, encoding, conventions):
    source, name, template = PLACES[place]
    raw = template.format(TEXTS[encoding]).encode(encoding)
    (tmp_path / "1.mp4").touch()
    if place == "tar":
        write_tar(tmp_path / name, {"1.mp4": b"", "1.txt": raw})
    else:
        (tmp_path / name).write_bytes(raw)
    if place == "prompts":
        (tmp_path / "videos.txt").write_text("1.mp4\n")
    config = DataConfig(source, str(tmp_path), cache=False, conventions=conventions)
    file = r"1\.(mp4|txt|json)" if source == "folder" else name
    with pytest.raises(vidtune.UserError, match=rf"{file}.* is not UTF-8.*data\.encoding"):
        captions(config)
    config.encoding = encoding
    assert captions(config) == [(TEXTS[encoding],)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_as_such_beside_files_in_a_code_page(encoding):
    assert Decoder("gbk").decode("café\r\n".encode(encoding), "a.txt") == "café\n"


def test_a_codec_that_is_not_for_text_is_refused(tmp_path):
    with pytest.raises(vidtune.UserError, match=r"data\.encoding=base64 is not known"):
        vidtune.compose("data=folder", f"data.path={tmp_path}", "data.encoding=base64")


@pytest.mark.exhaustive
@pytest.mark.parametrize("conventions", ["true", "false"])
def test_a_stopped_run_may_set_the_key_and_keeps_its_order(jobs, tmp_path, conventions):
    folder = shutil.copytree(jobs.clips, tmp_path / "set")
    data = (f"data.path={folder}", f"data.conventions={conventions}", "run.export=false")
    (folder / "3.txt").write_text("a café", "utf-8")
    unbroken = jobs.train("wan_t2v", *data, "train.steps=5")
    stopped = jobs.train("wan_t2v", *data, f"run.dir={tmp_path / 'run'}")
    (folder / "3.txt").write_text("a café", "cp1252")
    resume = (*data, f"run.dir={tmp_path / 'run'}", "train.steps=5")
    with pytest.raises(vidtune.UserError, match=r"data\.encoding"):
        jobs.train("wan_t2v", *resume)
    assert len(stopped.metrics) == 2
    resumed = jobs.train("wan_t2v", *resume, "data.encoding=cp1252")
    assert [line["loss"] for line in resumed.metrics] == [line["loss"] for line in unbroken.metrics]
