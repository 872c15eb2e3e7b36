"""`open_weights` on single files and their shards: safetensors, fp8, pickles and GGUF."""

import argparse
import collections
import json
import os
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import save_file

from quantized_files import json_tensor, write_fp8, write_gguf
from vidtune.errors import UserError
from vidtune.loading.weight_files import is_trainer_checkpoint, open_weights, weight_sources
from vidtune.utils.tensor_files import write_shards

FP8 = torch.float8_e4m3fn


@pytest.fixture
def state():
    generator = torch.Generator().manual_seed(0)
    shapes = {"q.weight": (64, 64), "q.bias": (64,), "ffn.weight": (16, 6), "patch.weight": (4, 3, 1, 2, 2)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def assert_holds(file, expected):
    assert file.shapes == {name: tuple(tensor.shape) for name, tensor in expected.items()}
    for name, tensor in expected.items():
        assert file[name].dtype == file.dtypes[name]
        assert file[name].is_contiguous() and not file[name].requires_grad
        assert torch.equal(file[name].double(), tensor.double()), name


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


WRITERS = {"safetensors": save_file, "pickle": torch.save, "gguf": write_gguf, "fp8": write_fp8}


@pytest.mark.parametrize("name", ["model.safetensors", "model.pth", "model.gguf", "download [1]"])
@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_is_recognized_by_its_content(tmp_path, state, kind, name):
    expected = WRITERS[kind](state, tmp_path / name) or state
    file = open_weights(tmp_path / name)
    assert_holds(file, expected)
    assert file.files == [tmp_path / name]
    assert not file.partial and not file.notes


@pytest.mark.parametrize("kind", WRITERS)
def test_threads_get_copies_that_they_may_change(tmp_path, state, kind):
    expected = WRITERS[kind](state, tmp_path / "model") or state
    file = open_weights(tmp_path / "model")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: file[name].zero_(), list(file) * 8))
    assert_holds(file, expected)


@pytest.mark.parametrize("kind", ["safetensors", "pickle", "gguf"])
def test_reading_leaves_nothing_in_memory(tmp_path, kind):
    # glibc returns blocks of over 32 MiB to the system as soon as they are freed.
    WRITERS[kind]({name: torch.ones(9 * 2**20) for name in "abc"}, tmp_path / "model")
    before = psutil.Process().memory_info().rss
    file = open_weights(tmp_path / "model")
    assert [file[name].min().item() for name in file] == [1, 1, 1]
    assert psutil.Process().memory_info().rss - before < 30 * 2**20


@pytest.mark.parametrize("kind", ["safetensors", "pickle"])
def test_a_file_may_be_larger_than_the_machines_memory(tmp_path, kind):
    path, size = tmp_path / "sparse", 2**30
    count = (psutil.virtual_memory().total + psutil.swap_memory().total) // size + 2
    if kind == "pickle":
        with torch.serialization.skip_data():
            large = {str(number): torch.empty(size, dtype=torch.uint8) for number in range(count)}
            torch.save(large | {"last": torch.empty(4, dtype=torch.uint8)}, path)
    else:
        end = count * size
        entries = {"large": (0, end), "last": (end, end + 4)}
        header = {name: {"dtype": "U8", "shape": [b - a], "data_offsets": [a, b]} for name, (a, b) in entries.items()}
        text = json.dumps(header).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        os.truncate(path, 8 + len(text) + end + 4)
    assert open_weights(path)["last"].tolist() == [0, 0, 0, 0]
    path.unlink()


# Shards and folders


@pytest.mark.parametrize("given", ["", "weights.safetensors.index.json", "weights-00002-of-00002.safetensors"])
def test_a_folder_an_index_or_one_shard_stands_for_all_shards(tmp_path, state, given):
    write_shards(tmp_path, "weights", state.items(), limit=16384)
    (tmp_path / "._weights-00001-of-00002.safetensors").write_bytes(b"\0\5\26\7")
    file = open_weights(tmp_path / given)
    assert_holds(file, state)
    assert file.files == sorted(tmp_path.glob("weights-*"))
    assert weight_sources(tmp_path) == [tmp_path / "weights.safetensors.index.json"]


def test_shards_need_no_index_and_a_scale_may_be_in_another_shard(tmp_path):
    torch.save({"q.weight": torch.ones(2, 2).to(FP8)}, tmp_path / "w-00001-of-00002.bin")
    torch.save({"q.scale_weight": torch.tensor(0.5)}, tmp_path / "w-00002-of-00002.bin")
    assert_holds(open_weights(tmp_path), {"q.weight": torch.full((2, 2), 0.5)})


def test_the_standard_name_is_chosen_over_other_components_and_copies(tmp_path, state):
    save_file(state, tmp_path / "diffusion_pytorch_model.safetensors")
    for name in ("Wan2.1_VAE.pth", "diffusion_pytorch_model.bin", "diffusion_pytorch_model.fp16.safetensors"):
        torch.save({"other": torch.ones(1)}, tmp_path / name)
    assert_holds(open_weights(tmp_path), state)
    assert len(weight_sources(tmp_path)) == 4
    assert not is_trainer_checkpoint(tmp_path)


def test_a_trainers_other_files_are_not_taken_for_weights(tmp_path, state):
    for name in ("pytorch_model_fsdp.bin", "optimizer.bin", "scheduler.bin", "random_states_0.pkl"):
        torch.save(state, tmp_path / name)
    assert open_weights(tmp_path).files == [tmp_path / "pytorch_model_fsdp.bin"]


# fp8 and int8


@pytest.mark.parametrize(
    ("options", "quantization"),
    [
        ({"style": "plain"}, "fp8"),
        ({"style": "plain", "dtype": torch.float8_e5m2}, "fp8"),
        ({"style": "scale_weight"}, "scaled fp8"),
        ({"style": "scale_weight", "per_row": True}, "scaled fp8"),
        ({"style": "comfy_quant"}, "scaled fp8"),
        ({"style": "metadata", "dtype": torch.float8_e5m2}, "scaled fp8"),
        ({"style": "comfy_quant", "dtype": torch.int8, "per_row": True}, "scaled int8"),
    ],
)
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_quantized_weights_come_back_at_their_own_scale(tmp_path, state, options, quantization, prefix):
    expected = write_fp8(state, tmp_path / "model.safetensors", prefix=prefix, **options)
    file = open_weights(tmp_path / "model.safetensors")
    assert_holds(file, prefixed(prefix, expected))
    assert 0 < (file[prefix + "q.weight"] - state["q.weight"]).norm() / state["q.weight"].norm() < 0.07
    assert file.quantization == quantization
    assert ("2 input scales" in " ".join(file.notes)) == (quantization != "fp8")


def test_a_flat_scale_applies_to_rows_and_the_tokenizer_stays_bytes(tmp_path):
    tokenizer = torch.tensor([0, 200, 7], dtype=torch.uint8)
    stored = {"q.weight": torch.ones(2, 2).to(FP8), "q.weight_scale": torch.tensor([2.0, 3]), "spiece_model": tokenizer}
    save_file(stored, tmp_path / "t5", {"note": "kept"})
    file = open_weights(tmp_path / "t5")
    assert_holds(file, {"q.weight": torch.tensor([[2.0, 2], [3, 3]]), "spiece_model": tokenizer})
    assert file["spiece_model"].dtype == torch.uint8
    assert file.metadata == {"note": "kept"}


@pytest.mark.parametrize(
    ("changes", "header", "reason"),
    [
        ({"q.comfy_quant": json_tensor({"format": "nvfp4"})}, None, "q is in nvfp4"),
        ({}, {"layers": {"q": {"format": "mxfp8"}}}, "q is in mxfp8"),
        ({"q.comfy_quant": json_tensor({"format": "int8_tensorwise", "convrot": True})}, None, "convrot"),
        ({"q.weight_scale_2": torch.ones(())}, None, "nvfp4"),
        ({"q.pre_quant_scale": torch.ones(4)}, None, "q.pre_quant_scale"),
        ({"k.weight.absmax": torch.ones(4)}, None, "bitsandbytes"),
        ({"k.SCB": torch.ones(4)}, None, "bitsandbytes"),
        ({"k.weight_scale_inv": torch.ones(1, 1)}, None, "each block"),
        ({"q.weight_scale": torch.ones(4, 2)}, None, r"shape \[4, 2\]"),
        ({"q.weight_scale": torch.ones(1, 4)}, None, r"shape \[1, 4\]"),
        ({"q.weight_scale": torch.ones(4, 1, dtype=torch.uint8)}, None, "scale of q.weight"),
        ({"q.weight_scale": torch.ones(4, 1).to(torch.float8_e8m0fnu)}, None, "F8_E8M0"),
        ({"q.weight": torch.ones(4, 2, dtype=torch.uint8)}, None, "packed into torch.uint8"),
        ({"k.weight": torch.ones(4, 4, dtype=torch.int8)}, None, "has no scale"),
    ],
)
def test_other_packings_are_refused_with_a_reason(tmp_path, changes, header, reason):
    stored = {"q.weight": torch.ones(4, 4).to(FP8), "q.weight_scale": torch.ones(())} | changes
    save_file(stored, tmp_path / "model", header and {"_quantization_metadata": json.dumps(header)})
    with pytest.raises(UserError, match=f"cannot undo: .*{reason}"):
        open_weights(tmp_path / "model")


# Pickles


def test_views_parameters_and_unusual_tensors_in_a_pickle(tmp_path):
    flat = torch.arange(60.0)
    state = {
        "slice": flat[7:19].view(3, 4),
        "transposed": flat[20:50].view(5, 6).T,
        "every third": flat[1::3],
        "expanded": flat[4:6].expand(3, 2),
        "parameter": torch.nn.Parameter(torch.randn(3).bfloat16()),
        "scalar": torch.tensor(5),
        "empty": torch.zeros(0, 3),
        "mask": torch.tensor([True, False]),
    }
    torch.save(state, tmp_path / "model.pt")
    assert_holds(open_weights(tmp_path / "model.pt"), state)


class AttributeDict(dict):
    pass


@pytest.mark.parametrize("wrapper", ["state_dict", "module", "model", "model_state_dict"])
def test_a_checkpoint_is_unwrapped_and_its_other_tensors_are_named(tmp_path, state, wrapper):
    checkpoint = {
        "epoch": 3,
        "args": argparse.Namespace(output=tmp_path),
        "hyper_parameters": AttributeDict(lr=1, size=2),
        "counts": collections.defaultdict(list, a=[1]),
        "losses": collections.deque([1.0, 2.0]),
        "numpy_rng": np.random.RandomState(0).get_state(),
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(2)}}}],
        wrapper: state,
        "ema": prefixed("ema.", state),
    }
    torch.save(checkpoint, tmp_path / "last.ckpt")
    allowed = torch.serialization.get_safe_globals()
    file = open_weights(tmp_path / "last.ckpt")
    assert_holds(file, state)
    assert "not used: optimizer_states, ema." in file.notes[0]
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


def test_several_state_dicts_keep_their_keys_as_prefixes(tmp_path, state):
    torch.save({"generator": state, "critic": state, "step": 1}, tmp_path / "model.pt")
    assert_holds(open_weights(tmp_path / "model.pt"), prefixed("generator.", state) | prefixed("critic.", state))


@pytest.mark.parametrize("given", ["", "latest", "1000", "1000/mp_rank_00_model_states.pt"])
def test_a_sat_folder_is_a_whole_model(tmp_path, state, given):
    for step, weights in {"1": {"old": torch.ones(1)}, "1000": state}.items():
        (tmp_path / step).mkdir()
        torch.save({"module": weights, "iteration": 1}, tmp_path / step / "mp_rank_00_model_states.pt")
    (tmp_path / "latest").write_text("1000\r\n")
    file = open_weights(tmp_path / given)
    assert_holds(file, state)
    assert not file.partial
    assert is_trainer_checkpoint(tmp_path) and is_trainer_checkpoint(tmp_path / "1000")


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_code_in_a_pickle_is_not_run(tmp_path, state):
    marker = tmp_path / "marker"
    torch.save({"state_dict": state, "hook": Calls(exec, f"open({str(marker)!r}, 'w').close()")}, tmp_path / "a.pt")
    assert_holds(open_weights(tmp_path / "a.pt"), state)
    # torch refuses the `os` module even as a placeholder.
    torch.save({"state_dict": state, "hook": Calls(os.mkdir, str(marker))}, tmp_path / "b.pt")
    with pytest.raises(UserError, match=r"needs posix\.mkdir\. Nothing was run"):
        open_weights(tmp_path / "b.pt")
    assert not marker.exists()

    torch.load(tmp_path / "a.pt", weights_only=False)
    assert marker.exists(), "The file would not have run anything, so this test shows nothing."


# GGUF


def test_gguf_names_its_type_and_keeps_unquantized_dtypes(tmp_path, state):
    state |= {"half": torch.randn(3, 5).half(), "brain": torch.randn(3, 5).bfloat16(), "large": torch.randn(1100, 1024)}
    expected = write_gguf(state, tmp_path / "model.gguf", prefix="model.diffusion_model.")
    file = open_weights(tmp_path / "model.gguf")
    assert_holds(file, prefixed("model.diffusion_model.", expected))
    assert file.dtypes["model.diffusion_model.brain"] == torch.bfloat16
    assert file.quantization == "GGUF Q8_0"
    assert file.metadata["general.architecture"] == "wan"


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K", "Q6_K", "Q8_K"])
def test_other_gguf_types_are_read_as_the_library_reads_them_or_refused(tmp_path, kind):
    import gguf

    kind = gguf.GGMLQuantizationType[kind]
    # Bytes below 64 make finite fp16 scales, wherever in a block those are.
    packed = np.random.default_rng(0).integers(64, size=(3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "wan")
    writer.add_tensor("q.weight", packed, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    if kind.name == "Q8_K":
        with pytest.raises(UserError, match="has the type Q8_K"):
            open_weights(tmp_path / "model.gguf")
    else:
        assert_holds(open_weights(tmp_path), {"q.weight": torch.from_numpy(gguf.dequantize(packed, kind))})


def test_the_tokenizer_in_a_gguf_file_is_stepped_over(tmp_path):
    import gguf

    tokens = [f"▁{number}" for number in range(20_000)]
    writer = gguf.GGUFWriter(tmp_path / "umt5.gguf", "t5encoder")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.5] * len(tokens))
    writer.add_name("after the tokens")
    writer.add_tensor("norm", np.arange(3, dtype=np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    tracemalloc.start()
    try:
        file = open_weights(tmp_path / "umt5.gguf")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**20  # Parsing the tokens takes over 20 MiB.
    assert_holds(file, {"norm": torch.arange(3.0)})
    assert file.metadata["general.name"] == "after the tokens"


def test_gguf_without_the_extra_says_how_to_install_it(tmp_path, state, monkeypatch):
    write_gguf(state, tmp_path / "model.gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UserError, match="pip install gguf"):
        open_weights(tmp_path / "model.gguf")
