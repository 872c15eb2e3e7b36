"""The format version in an encoded shard's header: older ones are migrated, and only newer ones are refused."""

import json

import pytest

from layouts import write_tar
from vidtune.data.streams import encoded
from vidtune.errors import UserError
from vidtune.runs import versions

SETTINGS = {"data.fps": 16}


def shard_with_header(folder, header):
    text = header if isinstance(header, str) else json.dumps(header)
    return write_tar(folder / "shard.tar", {"header.vidtune.json": text})


def test_a_shard_is_written_and_read_in_the_current_version(tmp_path):
    encoded.write_shard(tmp_path / "shard.tar", {"settings": SETTINGS}, {}, [])
    assert encoded.stored_header(tmp_path / "shard.tar") == {
        "version": versions.current_version("encoded shard"),
        "settings": SETTINGS,
    }


def test_an_older_shard_is_migrated_and_new_ones_get_the_new_version(tmp_path, monkeypatch):
    old_version = versions.current_version("encoded shard")
    encoded.write_shard(tmp_path / "old.tar", {"settings": SETTINGS}, {}, [])
    migrations = [*versions.MIGRATIONS["encoded shard"], lambda header: header | {"migrated": True}]
    monkeypatch.setitem(versions.MIGRATIONS, "encoded shard", migrations)
    encoded.write_shard(tmp_path / "new.tar", {"settings": SETTINGS}, {}, [])

    current = {"version": old_version + 1, "settings": SETTINGS}
    assert encoded.stored_header(tmp_path / "old.tar") == current | {"migrated": True}
    assert encoded.stored_header(tmp_path / "new.tar") == current


@pytest.mark.parametrize("rest", [{"settings": SETTINGS}, {"laid out": "differently"}])
def test_a_newer_shard_asks_for_an_upgrade(tmp_path, rest):
    newer = versions.current_version("encoded shard") + 1
    path = shard_with_header(tmp_path, {"version": newer, **rest})
    with pytest.raises(UserError, match=rf"shard\.tar/header has format version {newer}.*Upgrade vidtune"):
        encoded.stored_header(path)


@pytest.mark.parametrize("header", ['{"version": 1, "sett', [1], {"settings": SETTINGS}, {"version": 1}])
def test_a_damaged_header_is_not_taken_for_another_version(tmp_path, header):
    with pytest.raises(UserError, match="is not a whole header"):
        encoded.stored_header(shard_with_header(tmp_path, header))
