"""Input that is far too large is refused or skipped for what it is."""

import braceexpand
import pytest

import vidtune
from harness import dataloader
from layouts import dataset
from vidtune.data.sources import tar_shards
from vidtune.launch.worker import describe_error


@pytest.mark.parametrize(
    "pattern",
    [
        "x/{000000000..999999999}.tar",
        "x/{0..9999}/{0..9999}.tar",
        "{a,b{-999999999..0..2}}.tar",
        "{{0..999999999}}.tar",
        "{a,b}" * 40,
    ],
)
def test_a_vast_brace_pattern_is_refused_before_it_is_expanded(pattern, monkeypatch):
    monkeypatch.delattr(braceexpand, "braceexpand")
    with pytest.raises(vidtune.UserError, match="more than the limit of 1000000 tar shards"):
        tar_shards.find_shards(pattern)


@pytest.mark.parametrize(
    "pattern", ["a,b", "{07..12}", "{9..0..2}{a..e}", "{a,{1..3}{x,y},}-{z}", r"\{1..5\}{a\,b,c}", "{-2..2..0}"]
)
def test_the_limit_counts_exactly_what_a_pattern_expands_to(pattern, monkeypatch):
    address = f"none://{pattern}"  # A URL need not exist to be listed.
    count = len(list(braceexpand.braceexpand(address)))
    monkeypatch.setattr(tar_shards, "MAX_SHARDS", count)
    assert len(tar_shards.find_shards(address).addresses) == count
    monkeypatch.setattr(tar_shards, "MAX_SHARDS", count - 1)
    with pytest.raises(vidtune.UserError, match="more than the limit"):
        tar_shards.find_shards(address)


@pytest.mark.slow
def test_a_caption_of_20_mb_in_a_csv_costs_only_its_row(jobs, tmp_path):
    rows = ["video,caption", f"{jobs.clips}/0.mp4,{'a' * 20_000_000}", f"{jobs.clips}/1.mp4,a kite"]
    (tmp_path / "list.csv").write_text("\n".join(rows))
    (listed,) = dataset(jobs, "data=manifest", f"data.path={tmp_path / 'list.csv'}").sources.all
    assert [item.entry.captions for item in listed.usable_items()] == [("a kite",)]
    assert list(listed.skips.reasons.values()) == ["its caption has 20000000 characters, over the limit of 20000"]


@pytest.mark.slow
def test_a_caption_of_20_mb_in_webvids_csv_is_named_as_too_long(jobs, tmp_path):
    (tmp_path / "results.csv").write_text(f"videoid,name\n0,a kite\n1,{'a' * 20_000_000}\n2,a kite\n")
    with pytest.raises(vidtune.UserError, match="has a row that is over the limit of 1 MiB"):
        dataset(jobs, "data=webvid", f"data.path={tmp_path / 'results.csv'}", f"data.root={jobs.clips}")


def test_running_out_of_memory_while_a_step_loads_names_the_batch_size(jobs, monkeypatch):
    def fetch(spec):
        raise MemoryError

    data = dataset(jobs, "train.batch_size=3")
    monkeypatch.setattr(data.store, "fetch", fetch)
    with pytest.raises(MemoryError) as raised:
        next(iter(dataloader(data)))
    assert "out of memory, while loading a step of train.batch_size=3 clips" in describe_error(raised.value)
