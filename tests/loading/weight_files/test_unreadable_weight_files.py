"""Whatever is mistaken for weights gets a short message that names the cause."""

import zipfile

import pytest
import torch
from safetensors.torch import save_file

from quantized_files import write_gguf
from vidtune.errors import UserError
from vidtune.loading.weight_files import open_weights
from vidtune.utils.tensor_files import write_shards

STATE = {"q.weight": torch.arange(4096.0).view(64, 64), "q.bias": torch.ones(64)}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 2838303560\n"


def assert_refused(path, cause):
    with pytest.raises(UserError, match=cause) as raised:
        open_weights(path)
    message = str(raised.value)
    assert str(path.parent) in message
    assert len(message.replace(str(path.parent), "")) < 350
    assert "weights_only=False" not in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (bytes(4096), "unfinished download"),
        (LFS_POINTER, "git lfs pull"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>Log in</html>", "is a web page"),
        (b"Entry not found", "not a safetensors, PyTorch or GGUF file"),
        (b'{"_class_name": "WanModel"}', "not a safetensors, PyTorch or GGUF file"),
    ],
)
@pytest.mark.parametrize("name", ["model.safetensors", "mp_rank_00_model_states.pt"])
def test_a_download_that_is_not_the_file(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert_refused(tmp_path / name, cause)
    assert_refused(tmp_path, cause)


@pytest.mark.parametrize("write", [save_file, torch.save, write_gguf])
@pytest.mark.parametrize("kept", [9, 30, 100, 3000, -40])
def test_a_download_that_was_cut_off(tmp_path, write, kept):
    path = tmp_path / "model"
    write(STATE, path)
    path.write_bytes(path.read_bytes()[:kept])
    assert_refused(path, "damaged or cut off")


@pytest.mark.parametrize("write", [save_file, torch.save, write_gguf])
def test_a_file_that_is_cut_off_after_it_was_opened(tmp_path, write):
    path = tmp_path / "model"
    write(STATE, path)
    file = open_weights(path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(UserError, match="damaged or cut off"):
        file["q.weight"]


def test_a_missing_file_and_a_broken_link(tmp_path):
    assert_refused(tmp_path / "model.safetensors", "does not exist")
    (tmp_path / "model.safetensors").symlink_to("../blobs/1234")
    assert_refused(tmp_path / "model.safetensors", "is a link to ../blobs/1234")
    assert_refused(tmp_path, "is a link to ../blobs/1234")


def test_folders_with_no_weights_or_too_many(tmp_path):
    assert_refused(tmp_path, "holds no safetensors")
    (tmp_path / "vae").mkdir()
    save_file(STATE, tmp_path / "vae" / "high.safetensors")
    assert_refused(tmp_path, "only in its subfolders: vae")
    torch.save(STATE, tmp_path / "vae" / "low.pth")
    assert_refused(tmp_path / "vae", "several sets of weights: high.safetensors, low.pth")
    (tmp_path / "latest").write_text("global_step7")
    assert_refused(tmp_path, "names the checkpoint 'global_step7'")


@pytest.mark.parametrize("given", ["", "w.safetensors.index.json", "w-00001-of-00002.safetensors"])
def test_a_missing_shard_is_named(tmp_path, given):
    write_shards(tmp_path, "w", STATE.items(), limit=1)
    (tmp_path / "w-00002-of-00002.safetensors").unlink()
    assert_refused(tmp_path / given, "lacks 1 of the model's 2 files: w-00002-of-00002.safetensors")


def test_shards_of_two_models(tmp_path):
    for number in (1, 2):
        save_file(STATE, tmp_path / f"w-0000{number}-of-00002.safetensors")
    assert_refused(tmp_path, "so does an earlier shard")


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(path), "TorchScript"),
        (lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False), "before 1.6"),
        (lambda path: torch.save(STATE, path, pickle_protocol=4), "pickle protocol"),
        (lambda path: torch.save(torch.nn.Linear(1, 1), path), "not a state dict"),
        (lambda path: torch.save({"step": 3}, path), "holds no weights"),
        (lambda path: torch.save({"a": torch.empty(2, device="meta")}, path), "no values for a"),
    ],
)
def test_other_things_that_pytorch_saves(tmp_path, write, cause):
    write(tmp_path / "model.pt")
    assert_refused(tmp_path / "model.pt", cause)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_zip_archives_that_pytorch_did_not_write(tmp_path, compression):
    torch.save(STATE, tmp_path / "model.pt")
    with (
        zipfile.ZipFile(tmp_path / "model.pt") as saved,
        zipfile.ZipFile(tmp_path / "again.pt", "w", compression) as new,
    ):
        for name in saved.namelist():
            new.writestr(name, saved.read(name))
    assert_refused(tmp_path / "again.pt", "zipped again")
    with zipfile.ZipFile(tmp_path / "download.zip", "w", compression) as archive:
        archive.write(tmp_path / "model.pt", "model.pt")
    assert_refused(tmp_path / "download.zip", "Unzip it")
