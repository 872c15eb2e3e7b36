"""`stream_tensors` writes what the safetensors library reads, and holds one tensor at a time."""

import weakref

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from vidtune.errors import UserError
from vidtune.loading.parts import LazyWeights
from vidtune.utils.tensor_files import stream_tensors


def test_the_library_reads_a_streamed_file(tmp_path):
    tensors = {
        "odd length": torch.tensor([True, False, True]),
        "transposed": torch.randn(3, 5).T,
        "column": torch.randn(1, 4)[:, 2],
        'quoted "é"': torch.randn(2, 3, 1, 2, 2).bfloat16(),
        "fp8": torch.randn(7).to(torch.float8_e4m3fn),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 4),
        "parameter": torch.nn.Parameter(torch.randn(2)),
    }
    path = tmp_path / "model.safetensors"
    stream_tensors(tensors, path, {"comment": "ü" * 5000})
    loaded = load_file(path)
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert loaded[name].dtype == tensor.dtype
        assert torch.equal(loaded[name].double(), tensor.double())
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "pt", "comment": "ü" * 5000}


def test_each_tensor_is_made_once_and_freed_before_the_next(tmp_path):
    made = []

    def make(name):
        assert not any(storage() is not None for storage in made)
        tensor = torch.ones(4)
        made.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    stream_tensors(LazyWeights("abc", make), tmp_path / "model.safetensors")
    assert len(made) == 3


def test_a_place_that_cannot_be_written_is_a_user_error(tmp_path):
    with pytest.raises(UserError, match="could not be written"):
        stream_tensors({"a": torch.ones(1)}, tmp_path / "absent" / "model.safetensors")
