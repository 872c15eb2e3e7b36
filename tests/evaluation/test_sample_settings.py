"""`vidtune sample` on a base model, the settings that it takes or refuses, and how it divides the work."""

import math

import diffusers
import numpy as np
import pytest
import torch
from sampling_ranks import sample_here

import vidtune
from harness import exhaustive
from vidtune.cli import run_verbs
from vidtune.data import video
from vidtune.denoiser import attention
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import Precision
from vidtune.denoiser.selection import Selection
from vidtune.distributed.context import DistContext
from vidtune.evaluation.parallelism import choose_parallelism
from vidtune.jobs import inference
from vidtune.launch import sampling
from vidtune.models.factory import open_adapter
from vidtune.planning.tracing import trace_attention_shape
from vidtune.runs.claim import start_run
from vidtune.types import Bucket
from vidtune.utils.modules import CPU, relative_error

GIB = 2**30
BRIEF = ("--prompt=a kite", "--size", 32, 48, "--frames=5", "--inference-steps=3", "--guidance=2.5", "--seed=7")


@pytest.mark.slow
@pytest.mark.parametrize("miniature", ["wan_t2v", *exhaustive("wan_t2v_two_experts")])
def test_a_base_model_gives_the_video_of_the_diffusers_pipeline(folder_of, tmp_path, monkeypatch, miniature):
    written, write = [], video.write
    monkeypatch.setattr(video, "write", lambda path, frames, fps: written.append(frames) or write(path, frames, fps))
    seen = sample_here(["model=wan1_3b", f"model.path={folder_of(miniature)}", *BRIEF], tmp_path / "out")
    assert seen.answer["videos"] == [str(tmp_path / "out" / "00.mp4")]

    pipe = diffusers.DiffusionPipeline.from_pretrained(folder_of(miniature))
    settings = {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 3, "guidance_scale": 2.5}
    wanted = 255 * pipe("a kite", **settings, generator=torch.Generator().manual_seed(7)).frames[0]
    assert wanted.std() > 2 and np.abs(written[0] - wanted).max() < 0.6


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_base_model_takes_a_lora_and_a_component_from_other_files(jobs, folder_of):
    def latents(name, *arguments):
        seen = sample_here([*arguments, *BRIEF], jobs.folder / name)
        assert seen.error is None
        return [by_video[0] for by_video in seen.latents]

    run = jobs.train("wan_t2v", "select=lora", "optim.lr=3e-2")
    trained, base = latents("run", run.dir)
    assert relative_error(base, trained) > 1e-3
    model = ("model=wan1_3b", f"model.path={folder_of('wan_t2v')}")
    merged = jobs.export(run, "merged") / "transformer"
    overrides = {"lora": f"model.loras=[{{path:{run.export_dir}}}]", "file": f"model.components.transformer={merged}"}
    for name, override in overrides.items():
        assert relative_error(*latents(name, *model, override), trained) < 1e-5, name


@pytest.mark.slow
def test_the_kernel_and_the_memory_settings_take_effect_and_keep_the_video(folder_of, tmp_path, monkeypatch):
    def sampled(name, *overrides):
        seen = sample_here(["model=wan1_3b", f"model.path={folder_of('wan_t2v')}", *BRIEF, *overrides], tmp_path / name)
        assert seen.error is None
        return seen

    usual, backends, attend = sampled("usual"), set(), attention._sdpa_attention

    def noting_the_backend(order, *arguments, **options):
        if not torch.is_grad_enabled():  # The trial of a kernel has gradients.
            backends.add(order[0].name)
        return attend(order, *arguments, **options)

    monkeypatch.setattr(attention, "_sdpa_attention", noting_the_backend)
    small = sampled("small", "speed.attention=math", "memory.chunks=2")
    assert backends == {"MATH"} and "Attention: math" in small.said

    monkeypatch.setattr(inference, "room_for_weights", lambda _: 1)
    swapped, from_disk = sampled("swapped"), sampled("from_disk", "hardware.host_gib=0.01")
    assert "does not fit the GPU" in swapped.said and "from disk" not in swapped.said and "from disk" in from_disk.said
    assert from_disk.held["transformer"] < 0.1
    for other in (small, swapped, from_disk):
        torch.testing.assert_close(other.latents, usual.latents)


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["fp8", "nf4"])
def test_a_model_that_does_not_fit_stays_quantized_unless_it_is_read_from_disk(jobs, monkeypatch, precision):
    run = jobs.train("wan_t2v", "select=lora", f"precision={precision}", "optim.lr=3e-2", "run.export=false")
    usual = sample_here([run.dir, *BRIEF], jobs.folder / "usual")
    monkeypatch.setattr(inference, "room_for_weights", lambda _: 1)
    swapped = sample_here([run.dir, *BRIEF], jobs.folder / "swapped")
    assert "does not fit the GPU" in swapped.said and "not quantized" not in swapped.said
    torch.testing.assert_close(swapped.latents, usual.latents, rtol=0, atol=0)
    from_disk = sample_here([run.dir, *BRIEF, "hardware.host_gib=0.01"], jobs.folder / "from_disk")
    assert "not quantized" in from_disk.said and not torch.equal(from_disk.latents[0][0], usual.latents[0][0])


@pytest.mark.slow
def test_a_run_is_sampled_on_a_machine_that_lacks_its_kernel(jobs, capsys):
    run = jobs.train("wan_t2v", "select=lora", "speed.attention=flash", "run.export=false")
    # A CPU cannot train with a kernel for GPUs, so the run is only made to say that it did.
    run.config_file.write_text(run.config_file.read_text().replace("attention: flash", "attention: cudnn"))
    sampled = sample_here([run.dir, *BRIEF, "--no-base"], jobs.folder / "out")
    assert sampled.error is None and "cudnn, cannot run here" in sampled.said + capsys.readouterr().err
    asked = sample_here([run.dir, *BRIEF, "speed.attention=cudnn"], jobs.folder / "asked")
    assert "speed.attention=cudnn cannot run here" in asked.error


def test_the_kernels_are_timed_on_one_ranks_share_of_the_largest_attention(jobs):
    config = jobs.config("wan_t2v", "strategy.context_parallel=2")
    adapter = open_adapter(config.model)
    shape = trace_attention_shape(MetaDenoiser.create(adapter, Selection([]), Precision()), config, Bucket(9, 64, 64))
    assert shape == (1, 1, 3 * 4 * 4, adapter.config.attention_head_dim)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_eight_ranks_can_share_the_dummy_pass_of_a_model_that_splits_each_frame():
    config = vidtune.compose("model=easyanimate_v3_512", "model.weights=random", "strategy.context_parallel=8")
    adapter = open_adapter(config.model)

    def trace(bucket):
        return trace_attention_shape(MetaDenoiser.create(adapter, Selection([]), Precision()), config, bucket)

    with pytest.raises(vidtune.UserError, match="too few tokens"):
        trace(Bucket(8, 32, 32))
    assert trace(adapter.geometry().smallest()) != attention.SMALL_SHAPE


@pytest.fixture
def started(monkeypatch, tmp_path):
    """The jobs that would have started."""
    calls = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sampling, "run_job", lambda _, config, dirs, **more: calls.append((config, more)) or {})
    return calls


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model=toy", "Give --prompt"),
        ("precision=bf16 --prompt=a", "no model is named"),
        ("model=toy --prompt=a --best", "--best needs a run"),
        ("model=toy --prompt=a --no-base", "--no-base needs a run"),
        ("model=toy --prompt=a --processes=0", "--processes 0"),
        ("model=toy --prompt=a --processes=2 strategy.processes=2", "Remove one"),
        ("model=toy --prompt=a --processes=3 strategy.context_parallel=2", "must divide --processes 3"),
        ("model=toy --prompt=a strategy=zero3", "use strategy=fsdp"),
        ("model=toy --prompt=a strategy=fsdp precision=fp8", "are not sharded"),
        ("model=toy --prompt=a strategy=fsdp memory.stream_frozen=true", "needs strategy=ddp"),
        ("model=toy --prompt=a speed.compile=true", "no effect on `vidtune sample`"),
        ("model=toy --prompt=a memory.checkpointing=all", "no effect on `vidtune sample`"),
        ("sweep/select=lora", "is not a run folder"),
    ],
)
@pytest.mark.slow
def test_a_setting_that_cannot_be_honored_is_refused_before_any_job(started, arguments, message):
    with pytest.raises(vidtune.UserError, match=message):
        run_verbs.run("sample", arguments.split())
    assert started == []


@pytest.mark.slow
def test_how_a_run_trained_does_not_limit_how_it_is_sampled(started, tmp_path):
    training = ("strategy=zero3", "strategy.processes=8", "strategy.context_parallel=2", "hardware.gpus=8")
    # A sweep names its jobs' folders after their overrides.
    with start_run(vidtune.compose(*training, "memory.vae=tiled", "run.dir=select\\=full")) as run:
        (run.checkpoint_dir / "step-00000001").mkdir(parents=True)
    vidtune.sample("select=full")
    vidtune.sample(run, "precision=fp8", prompts="a kite", processes=3)
    (usual, usual_job), (quantized, quantized_job) = started
    assert (usual_job["processes"], usual_job["context_parallel"], usual_job["checkpoint"]) == (1, None, str(run.dir))
    assert (usual.strategy.backend, usual.memory.vae, quantized.precision.frozen) == ("auto", "tiled", "fp8")
    assert (quantized_job["processes"], quantized_job["settings"]) == (3, {"prompts": ["a kite"]})


@pytest.fixture(scope="module")
def wan14b():
    config = vidtune.compose("model=wan14b", "model.weights=random", "strategy=auto")
    adapter = open_adapter(config.model)
    size = adapter.parts.size("transformer")
    adapter.parts.size = lambda _: size  # Counting builds the full-size model each time.
    return config, adapter


@pytest.mark.parametrize(
    ("ranks", "tokens", "asked", "room_gib", "expected", "said"),
    [
        (4, 32760, None, 16, (4, "fsdp", False), "6.7 GiB for each"),
        (2, 32760, None, 8, (2, "fsdp", True), "in host memory"),
        (12, 32760, None, 16, (6, "fsdp", False), "at most 8 ranks"),
        (4, 3, None, 16, (2, "fsdp", False), "only 3 tokens"),
        (4, 32760, 1, 55, (1, "accelerate", False), "3 without a video"),
        (4, 32760, 1, 16, (1, "fsdp", False), "does not fit one GPU"),
    ],
)
def test_the_choice_follows_the_model_and_the_memory(wan14b, ranks, tokens, asked, room_gib, expected, said):
    dist = DistContext(CPU, world_size=ranks, local_world_size=ranks)
    chosen = choose_parallelism(*wan14b, dist, Precision(torch.bfloat16), [tokens], asked, room_gib * GIB)
    strategy = chosen.strategy
    assert (strategy.context_parallel, strategy.backend, strategy.offload) == expected
    assert said in " ".join(chosen.explanation) and chosen.fits


@pytest.mark.parametrize(("asked", "message"), [(3, "must divide --processes"), (4, "more than a video's 2 tokens")])
def test_a_group_that_cannot_work_is_refused(wan14b, asked, message):
    dist = DistContext(CPU, world_size=4, local_world_size=4)
    with pytest.raises(vidtune.UserError, match=message):
        choose_parallelism(*wan14b, dist, Precision(), [2], asked, math.inf)
