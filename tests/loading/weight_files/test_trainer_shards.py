"""`open_weights` on the checkpoints of ZeRO and FSDP. In the slow tests, two real ranks write them."""

import math
import os
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from trainer_checkpoints import Shards, write_checkpoints
from vidtune.errors import UserError
from vidtune.loading.weight_files import is_trainer_checkpoint, open_weights

FROZEN = ("frozen.weight", "frozen.bias")
BF16 = {"bf16": {"enabled": True}}


def make_state():
    """The sizes are odd, so that the ranks' parts need padding. One tensor is too small to give each rank a value."""
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "embed.weight": (7, 5),
        "blocks.0.weight": (3, 3, 1, 3, 3),
        "blocks.0.bias": (3,),
        "blocks.0.gate": (1,),
        "blocks.1.weight": (9, 11),
        "blocks.1.bias": (9,),
        "frozen.weight": (5, 3),
        "frozen.bias": (5,),
        "norm.mean": (3,),
    }
    state = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    # These do not train, so training in bf16 would round them.
    state |= {name: state[name].bfloat16().float() for name in (*FROZEN, "norm.mean")}
    return state | {"head.weight": state["embed.weight"], "norm.count": torch.tensor(7)}


STATE = make_state()
CASES = {
    "zero1": {"strategy": "zero1", "config": BF16},
    "zero2": {"strategy": "zero2", "config": BF16, "tag": "checkpoint"},
    "zero3": {"strategy": "zero3", "zero": {"sub_group_size": 30}, "tag": "pytorch_model"},
    "zero1 with fp32 gradients": {"strategy": "zero1", "config": BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}},
    "zero2 without frozen": {"strategy": "zero2", "exclude_frozen": True, "zero": {"round_robin_gradients": True}},
    "zero3 without frozen": {"strategy": "zero3", "exclude_frozen": True},
    "fsdp": {"strategy": "fsdp"},
}


def on_real_ranks(test):
    return pytest.mark.slow(pytest.mark.xdist_group("trainer_shards")(test))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("shards")
    common = {"state": STATE, "frozen": FROZEN, "buffers": ("norm.mean",)}
    write_checkpoints([Shards(folder=root / name, **common, **case) for name, case in CASES.items()], root)
    return root


def assert_holds(file, expected):
    assert file.shapes == {name: tuple(tensor.shape) for name, tensor in expected.items()}
    for name, tensor in expected.items():
        assert file[name].dtype == file.dtypes[name]
        assert torch.equal(file[name].double(), tensor.double()), name


@on_real_ranks
@pytest.mark.parametrize("case", CASES)
def test_the_weights_come_back_exactly_from_any_path_into_the_checkpoint(written, case):
    expected = {name: tensor for name, tensor in STATE.items() if not ("without frozen" in case and name in FROZEN)}
    if case == "fsdp":
        expected = {f"model.{name}": tensor for name, tensor in expected.items()}
    (one_rank,) = [*(written / case).glob("*/*rank_1*optim_states.pt"), *(written / case).glob("pytorch*/__1_0.distcp")]
    for path in (written / case, one_rank.parent, one_rank):
        file = open_weights(path)
        assert_holds(file, expected)
        assert file.partial and file.quantization is None
        assert sorted(file.files) == sorted(one_rank.parent.iterdir())
    assert is_trainer_checkpoint(written / case)


@on_real_ranks
@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("zero2", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        ("zero2", "mp_rank_00_model_states.pt"),
        ("zero3", "zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("zero3", "zero_pp_rank_1_mp_rank_00_model_states.pt"),
        ("fsdp", "__1_0.distcp"),
        ("fsdp", ".metadata"),
    ],
)
def test_a_file_that_is_cut_off_or_missing_is_named(written, tmp_path, case, name):
    folder = shutil.copytree(written / case, tmp_path / "copy")
    (path,) = [path for path in folder.glob(f"*/{name}") if path.parent.name != "optimizer_0"]
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(UserError, match=f"{name} is damaged or cut off"):
        open_weights(folder)
    path.unlink()
    assert is_trainer_checkpoint(folder)
    with pytest.raises(UserError, match=f"(lacks|has no).* {name}|{name} does not exist"):
        open_weights(folder)


@on_real_ranks
def test_without_its_optimizer_files_only_stage_2_still_has_the_weights(written, tmp_path):
    for case in ("zero2", "zero3"):
        shutil.copytree(written / case, tmp_path / case, ignore=shutil.ignore_patterns("*optim_states.pt"))
    rounded = {name: tensor.bfloat16() for name, tensor in STATE.items()}
    assert_holds(open_weights(tmp_path / "zero2"), rounded)
    with pytest.raises(UserError, match=r"lacks a file of rank 0, 1, .*optim_states"):
        open_weights(tmp_path / "zero3")


@on_real_ranks
def test_an_optimizers_own_folder_holds_no_weights(written):
    with pytest.raises(UserError, match=r"holds no weights\..* not used: optimizer"):
        open_weights(written / "fsdp" / "optimizer_0")


# More ranks than a test can start. These files follow the description of the format.

TRAINED = {"a": torch.arange(50.0).view(5, 10), "b": torch.arange(100.0, 107), "c": torch.arange(200.0, 231)}
RANKS = 12


def padded(tensor, multiple):
    return torch.cat([tensor.flatten(), torch.full([-tensor.numel() % multiple], math.nan)])


def write_many_ranks(folder, stage):
    shapes = [{name: tensor.shape for name, tensor in TRAINED.items()}]
    model = {"module": {}, "param_shapes": shapes, "global_steps": 5}
    for rank in range(RANKS):
        if stage == 3:
            flat = torch.cat([padded(tensor, RANKS).chunk(RANKS)[rank] for tensor in TRAINED.values()])
            state = {"fp32_flat_groups": [flat[:3], flat[3:]], "partition_count": RANKS}
            torch.save(model, folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        else:
            group = padded(torch.cat([padded(tensor, 8) for tensor in TRAINED.values()]), 2 * RANKS)
            state = {
                "single_partition_of_fp32_groups": [group.chunk(RANKS)[rank]],
                "param_alignment_paddings": [[-tensor.numel() % 8 for tensor in TRAINED.values()]],
                "partition_count": [RANKS],
            }
            torch.save(model, folder / "mp_rank_00_model_states.pt")
        torch.save({"optimizer_state_dict": state}, folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


@pytest.mark.parametrize("stage", [2, 3])
def test_ranks_are_ordered_as_numbers_and_the_last_is_missed(tmp_path, stage):
    write_many_ranks(tmp_path, stage)
    assert_holds(open_weights(tmp_path), TRAINED)
    for path in tmp_path.glob("zero_pp_rank_11_*"):
        path.unlink()
    with pytest.raises(UserError, match="written by 12 ranks, but lacks a file of rank 11,"):
        open_weights(tmp_path)


@pytest.mark.parametrize(
    ("stage", "name", "changes", "cause"),
    [
        (3, "zero_pp_rank_4_mp_rank_00_model_states.pt", {"global_steps": 6}, "different steps"),
        (3, "zero_pp_rank_0_mp_rank_00_model_states.pt", {"param_shapes": [{"a": (5, 10)}]}, "should have 5"),
        (3, "zero_pp_rank_0_mp_rank_00_model_states.pt", {"param_shapes": [{"a": (50, 10)}]}, "too few values for a"),
        (2, "mp_rank_00_model_states.pt", {"param_shapes": [{"a": (5,)}]}, "a group of 11 trained values takes 96"),
        (2, "mp_rank_00_model_states.pt", {"module": None}, "not laid out as ZeRO"),
    ],
)
def test_files_that_do_not_belong_together_are_refused(tmp_path, stage, name, changes, cause):
    write_many_ranks(tmp_path, stage)
    torch.save(torch.load(tmp_path / name) | changes, tmp_path / name)
    with pytest.raises(UserError, match=cause):
        open_weights(tmp_path)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ("zero_pp_rank_12_mp_rank_00_optim_states.pt", "different numbers of ranks"),
        ("bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", "with and without bf16_"),
        ("zero_pp_rank_0_mp_rank_01_optim_states.pt", "tensor or pipeline parallelism"),
    ],
)
def test_a_file_too_many_is_refused(tmp_path, extra, cause):
    write_many_ranks(tmp_path, 2)
    shutil.copy(tmp_path / "zero_pp_rank_0_mp_rank_00_optim_states.pt", tmp_path / extra)
    with pytest.raises(UserError, match=cause):
        open_weights(tmp_path)


# torch.distributed.checkpoint also writes from a single process.


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distcp_names_what_it_leaves_out_and_runs_none_of_it(tmp_path):
    marker, folder = tmp_path / "marker", tmp_path / "step"
    moments = {"state": {"a": {"exp_avg": torch.ones(2)}}}
    state = STATE | {"half": torch.ones(2, 0, 3).half(), "optimal.weight": torch.ones(1).bfloat16()}
    dcp.save({"app": {"model": state, "optim": moments}, "hook": MakesFolder(marker)}, checkpoint_id=folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.planner_data = MakesFolder(marker)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))

    file = open_weights(folder)
    assert_holds(file, {f"app.model.{name}": tensor for name, tensor in state.items()})
    assert "not used: app.optim, hook." in file.notes[0]
    assert not marker.exists()

    dcp.FileSystemReader(folder).read_metadata()
    assert marker.exists(), "The file would not have run anything, so this test shows nothing."


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("absolute", [False, True])
def test_distcp_reads_nothing_outside_its_folder(tmp_path, absolute):
    folder = tmp_path / "step"
    dcp.save({"a": torch.ones(2)}, checkpoint_id=folder)
    outside = shutil.move(folder / "__0_0.distcp", tmp_path)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    for place in metadata.storage_data.values():
        place.relative_path = str(outside) if absolute else "../__0_0.distcp"
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(UserError, match="outside its folder"):
        open_weights(folder)
