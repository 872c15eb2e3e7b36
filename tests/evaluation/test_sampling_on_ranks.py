"""`vidtune sample --processes N` makes the videos that one process makes, and each rank holds only its share."""

import json
import subprocess
from pathlib import Path

import pytest
from sampling_ranks import sample_here, sample_on_ranks

import miniatures
from harness import FAULTS, Jobs, forked_command
from ranks import ONE_NODE, TORCHRUN, train_all
from vidtune.runs.records import SampleIndex, sample_folder
from vidtune.utils.modules import relative_error

pytestmark = pytest.mark.slow

# Wan makes 3 × 3 × 3 tokens of this, which two ranks cannot share evenly.
ODD_SIZE = ("--size", 48, 48, "--frames", 9)
LEARNS = ("optim.lr=3e-2", "run.export=false")


def base_model(jobs, miniature, *arguments, wide=False):
    """The arguments that sample a miniature with no run."""
    model = [text for text in jobs.overrides(miniature, wide=wide) if text.startswith(("model", "data.size", "data.f"))]
    return [*model, *inputs(jobs, miniature), *arguments]


def inputs(jobs, miniature):
    text = [] if "svd" in miniature else ["--prompt", "a kite"]
    from_image = any(word in miniature for word in ("_i2v", "inpaint", "_image"))
    return [*text, *["--image", jobs.clips / "0.mp4"] * from_image, "--inference-steps=3", "--guidance=2.5"]


def compare(commands, folder, ranks):
    """Return, by name, the evidence of each command in one process and on each of the ranks."""
    together = sample_on_ranks(commands, folder / "ranks", ranks)
    alone = {
        name: sample_here([word for word in words if not str(word).startswith("strategy")], folder / name)
        for name, words in commands.items()
    }
    return {name: (alone[name], together[name]) for name in commands}


def assert_same_videos(alone, ranks, tolerance=1e-5):
    """Each video is made once, its latents are one process's to rounding, and the first rank lists all the files."""
    assert [one.error for one in (alone, *ranks)] == [None] * (1 + len(ranks)) and alone.latents
    for model, expected in enumerate(alone.latents):
        made = [item for rank in ranks for item in rank.latents[model].items()]
        assert sorted(index for index, _ in made) == list(expected) != []
        for index, latents in made:
            assert relative_error(latents, expected[index]) <= tolerance
    folders = [Path(one.answer["out"]) for one in (alone, ranks[0])]
    names = [[Path(path).name for path in one.answer["videos"]] for one in (alone, ranks[0])]
    assert names[0] == names[1] and {path.name for path in folders[1].iterdir()} == {*names[0], "index.json"}
    assert SampleIndex.open(folders[0]).videos == SampleIndex.open(folders[1]).videos
    if not tolerance:
        assert all((folders[0] / name).read_bytes() == (folders[1] / name).read_bytes() for name in names[0])


def assert_shared(alone, ranks):
    """Every rank has worked on a part of the tokens, with a part of the weights."""
    assert alone.held["transformer"] == 1
    for rank in ranks:
        assert max(rank.tokens) < max(alone.tokens)
        assert rank.held.keys() == alone.held.keys() == rank.called
        assert all(0 < share < 1.2 / len(ranks) for share in rank.held.values()), rank.held


@pytest.fixture(scope="module")
def wan(tmp_path_factory, folder_of, clips):
    jobs = Jobs(tmp_path_factory.mktemp("wan_on_ranks"), folder_of, clips)
    run = jobs.train("wan_t2v", "select=lora", "ema.decay=0.5", *LEARNS)
    experts = "wan_t2v_two_experts"
    commands = {
        "shared": [run.dir, *inputs(jobs, "wan_t2v"), *ODD_SIZE],
        "dealt": base_model(jobs, "wan_t2v", "--samples=3", "strategy.context_parallel=1"),
        "idle": base_model(jobs, "wan_t2v", "strategy.context_parallel=1"),
        "experts": base_model(jobs, experts),
        "experts_dealt": base_model(jobs, experts, "--samples=3", "strategy.context_parallel=1", "strategy=fsdp"),
    }
    return compare(commands, jobs.folder, ranks=2)


@pytest.mark.xdist_group("wan_on_ranks")
class TestWan:
    def test_two_ranks_share_a_video_and_the_weights(self, wan):
        alone, ranks = wan["shared"]
        assert_same_videos(alone, ranks)
        assert_shared(alone, ranks)
        assert [rank.tokens for rank in ranks] == [{14}, {13}]
        trained, base = (latents[0] for latents in ranks[0].latents)
        assert relative_error(trained, base) > 1e-3
        assert "all 2 ranks share each one" in ranks[0].said and "sharded over 2 ranks" in ranks[0].said

    def test_only_the_first_rank_of_a_group_loads_the_encoders_and_the_vae(self, wan):
        first, second = wan["shared"][1]
        assert {"text_encoder", "vae"} <= first.loaded and second.loaded == {"scheduler"}

    def test_dealt_videos_are_exactly_those_of_one_process(self, wan):
        alone, ranks = wan["dealt"]
        assert_same_videos(alone, ranks, tolerance=0)
        assert [list(rank.latents[0]) for rank in ranks] == [[0, 2], [1]]
        assert "dealt to 2 ranks, because strategy.context_parallel=1" in ranks[0].said

    def test_a_rank_without_a_video_loads_nothing(self, wan):
        alone, ranks = wan["idle"]
        assert_same_videos(alone, ranks, tolerance=0)
        assert [rank.held["transformer"] for rank in ranks] == [1, 0] and "1 without a video" in ranks[0].said

    def test_both_experts_are_shared(self, wan):
        assert_same_videos(*wan["experts"])
        assert_shared(*wan["experts"])

    def test_a_rank_that_has_finished_still_lends_its_shards_of_both_experts(self, wan):
        alone, ranks = wan["experts_dealt"]
        assert_same_videos(alone, ranks)
        assert all(share < 0.6 for rank in ranks for share in rank.held.values())


# The miniatures of the other families and tasks that have context parallelism.
OTHERS = [
    "wan_i2v",
    "wan_ti2v_image",
    "wan_i2v_two_experts",
    "cogvideox_t2v",
    "cogvideox_i2v_1_5",
    "easyanimate_inpaint",
    miniatures.V3,
]


@pytest.mark.exhaustive
@pytest.mark.parametrize("miniature", OTHERS)
def test_every_family_with_context_parallelism_shares_a_video(jobs, miniature):
    (result,) = compare({"case": base_model(jobs, miniature)}, jobs.folder, ranks=2).values()
    assert_same_videos(*result)
    assert_shared(*result)


@pytest.mark.exhaustive
def test_svd_deals_its_videos_and_refuses_to_share_one(jobs):
    dealt = base_model(jobs, "svd_i2v", "--samples=2")
    commands = {"dealt": dealt, "sharded": [*dealt, "strategy=fsdp"], "shared": [*dealt, "strategy.context_parallel=2"]}
    results = compare(commands, jobs.folder, ranks=2)
    assert_same_videos(*results["dealt"], tolerance=0)
    assert "has no context parallelism" in results["dealt"][1][0].said
    assert_same_videos(*results["sharded"])
    assert "no single sequence of tokens" in results["shared"][1][0].error


@pytest.mark.exhaustive
def test_the_memory_settings_hold_on_two_ranks(jobs):
    trained = jobs.config("wan_t2v", "select=full", "strategy=zero3", "strategy.context_parallel=2", *LEARNS)
    (run,) = train_all([trained], jobs.folder, ranks=2)
    settings = {
        "full": [],
        "offload": ["strategy=fsdp_offload"],
        "whole": ["strategy=ddp"],
        "swap": ["memory.stream_frozen=true", "memory.chunks=2", "memory.text_encoder=stream", "memory.vae=tiled"],
        "math": ["speed.attention=math"],
        "bf16": ["precision=bf16"],
        "fp8": ["precision=fp8"],
    }
    commands = {name: [run.dir, *inputs(jobs, "wan_t2v"), *more] for name, more in settings.items()}
    commands["swapped_experts"] = base_model(jobs, "wan_t2v_two_experts", "strategy=ddp")
    results = compare(commands, jobs.folder, ranks=2)
    for name, (alone, ranks) in results.items():
        assert_same_videos(alone, ranks, tolerance=2e-2 if name == "bf16" else 1e-5)
        assert max(ranks[1].tokens) < max(alone.tokens)
    assert relative_error(*(latents[0] for latents in results["full"][0].latents)) > 1e-3
    for name in ("full", "offload", "bf16"):
        assert_shared(*results[name])
    first = {name: ranks[0] for name, (_, ranks) in results.items()}
    assert first["whole"].held == {"transformer": 1} and "block swap" in first["swap"].said
    assert "Float8Tensor" in first["fp8"].types and "fp8 weights cannot be sharded" in first["fp8"].said


@pytest.mark.exhaustive
def test_a_quantized_runs_lora_and_a_sharded_dora_give_their_own_validation_samples(jobs):
    asked = ("select=lora", "validation.prompts=[kite]", "validation.inference_steps=3", *LEARNS)
    runs = {
        "fp8": jobs.train("wan_t2v", *asked, "precision=fp8"),
        "dora": jobs.train("wan_t2v", *asked, "select.dora=true"),
    }
    results = compare({name: [run.dir, "--no-base"] for name, run in runs.items()}, jobs.folder, ranks=2)
    for name, (alone, ranks) in results.items():
        assert_same_videos(alone, ranks)
        validated = sample_folder(runs[name].dir, 2) / "00.mp4"
        assert Path(alone.answer["videos"][0]).read_bytes() == validated.read_bytes()
    assert_shared(*results["dora"])


@pytest.mark.exhaustive
def test_more_ranks_than_heads_form_groups_and_heads_need_not_divide(jobs):
    commands = {"groups": base_model(jobs, "wan_t2v_two_experts", "--samples=3"), "idle": base_model(jobs, "wan_t2v")}
    for alone, ranks in compare(commands, jobs.folder, ranks=4).values():
        assert_same_videos(alone, ranks)
        assert "2 context-parallel groups of 2" in ranks[0].said and "2 attention heads" in ranks[0].said
    (jobs.folder / "three").mkdir()
    results = compare({"four_heads": base_model(jobs, "wan_t2v", wide=True)}, jobs.folder / "three", ranks=3)
    assert_same_videos(*results["four_heads"])
    assert_shared(*results["four_heads"])


def test_the_command_starts_the_ranks_and_a_base_model_gets_a_folder(jobs):
    done = forked_command("sample", *base_model(jobs, "wan_t2v"), "--processes=2", "--json", cwd=jobs.folder)
    answer = json.loads(done.stdout)
    assert answer["videos"] == [str(path) for path in jobs.folder.glob("outputs/*/*/00.mp4")] != []
    assert answer["step"] == 0 and done.stderr.count("all 2 ranks share each one") == 1


@pytest.mark.exhaustive
def test_a_rank_that_fails_ends_the_job_with_its_message(jobs):
    arguments = base_model(jobs, "wan_t2v", "model.adapter=failing_rank.SecondRankFails", "--config-dir", FAULTS)
    done = forked_command("sample", *arguments, "--processes=2", "--out=out", cwd=jobs.folder, check=False)
    assert done.returncode == 1 and "Sampling 00.mp4 failed: OutOfMemoryError" in done.stderr, done.stderr
    assert "Traceback" not in done.stderr and not (jobs.folder / "out").exists()

    dealt = (*arguments, "--processes=2", "--samples=2", "strategy.context_parallel=1", "--out=out")
    done = forked_command("sample", *dealt, cwd=jobs.folder, check=False)
    assert done.returncode == 1 and "Sampling 01.mp4 failed" in done.stderr and "The other videos" in done.stderr
    assert [video.file for video in SampleIndex.open(jobs.folder / "out").videos] == ["00.mp4"]


@pytest.mark.exhaustive
def test_a_rank_that_is_stopped_while_it_reports_an_error_prints_no_traceback(jobs):
    arguments = base_model(jobs, "wan_t2v", "model.adapter=failing_rank.StoppedWhileFailing", "--config-dir", FAULTS)
    done = forked_command("sample", *arguments, cwd=jobs.folder, check=False)
    assert done.returncode == 1 and "The rank's own error." in done.stderr and "Traceback" not in done.stderr


@pytest.mark.exhaustive
def test_ctrl_c_stops_all_ranks_and_leaves_nothing(jobs):
    arguments = base_model(jobs, "wan_t2v", "model.adapter=failing_rank.CtrlCOnSecondRank", "--config-dir", FAULTS)
    done = forked_command("sample", *arguments, "--processes=2", "--out=out/new", cwd=jobs.folder, check=False)
    assert done.returncode == 130 and "Traceback" not in done.stderr, done.stderr
    assert list(jobs.folder.glob("out/*")) == []


@pytest.mark.exhaustive
def test_the_ranks_of_torchrun_are_used(jobs):
    arguments = map(str, base_model(jobs, "wan_t2v", "--out=out"))
    launch = [*TORCHRUN, *ONE_NODE, "--nproc-per-node=2", "-m", "vidtune", "sample", *arguments]
    done = subprocess.run(launch, cwd=jobs.folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and done.stdout.count("all 2 ranks share each one") == 1, done.stdout + done.stderr
    assert sorted(path.name for path in (jobs.folder / "out").iterdir()) == ["00.mp4", "index.json"]


@pytest.mark.exhaustive
def test_both_trained_experts_are_sharded_or_take_turns(jobs):
    experts = "wan_t2v_two_experts"
    settings = ("model.options.expert=both", "select=lora", "train.steps=4", "memory.offload_idle_expert=true")
    arguments = [jobs.train(experts, *settings, *LEARNS).dir, *inputs(jobs, experts)]
    results = compare({"shared": arguments, "idle": [*arguments, "strategy.context_parallel=1"]}, jobs.folder, ranks=2)
    for alone, ranks in results.values():
        assert_same_videos(alone, ranks)
    alone, ranks = results["shared"]
    assert alone.held == {"transformer": 0, "transformer_2": 1}
    assert all(0 < rank.held[name] < 0.6 for rank in ranks for name in alone.held)
