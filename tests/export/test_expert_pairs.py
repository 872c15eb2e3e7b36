"""What a run of both of Wan 2.2's experts samples, measures and exports, and the ways to load that back."""

import contextlib
import re
import shutil
from pathlib import Path
from statistics import fmean

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ranks
import vidtune
from harness import FAULTS, Jobs, largest_difference, trained_weights
from vidtune.data import video
from vidtune.evaluation import sampler
from vidtune.evaluation.synced_forward import SyncedForward
from vidtune.export import formats
from vidtune.jobs import check, convert, export, inference, sample
from vidtune.loading.expert_files import named_expert, pair_in, pair_of
from vidtune.runs import records

pytestmark = pytest.mark.xdist_group("expert_pairs")

T2V, I2V = "wan_t2v_two_experts", "wan_i2v_two_experts"
BOTH = "model.options.expert=both"
EXPERTS = {"high_noise": "transformer", "low_noise": "transformer_2"}
HIGH, LOW = (f"pytorch_lora_weights_{name}.safetensors" for name in EXPERTS)
# A scale of 1/4, and enough training that each expert's LoRA shows in a video.
LORA = ("select=lora", "select.rank=4", "select.alpha=1", "optim.lr=0.2", "optim.warmup_steps=0", "train.steps=4")
TEMPORAL = ("select=temporal", "optim.lr=0.05", "train.steps=4")
OFFLOAD = "memory.offload_idle_expert=true"
SAMPLES = ("validation.prompts=[a kite]", "validation.inference_steps=4", "validation.guidance=2", "validation.seed=7")
KEEPS = ("checkpoint.every_steps=3", "checkpoint.keep_last=2", "checkpoint.keep_lora=diffusers")


@contextlib.contextmanager
def watching_samples():
    """Yields the list of the videos that are sampled meanwhile, as they are before the video codec."""
    decoded, decode = [], sampler.decode_latents
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler, "decode_latents", lambda *arguments: decoded.append(decode(*arguments)) or decoded[-1])
        yield decoded


def train_and_watch(jobs, miniature, *overrides):
    """Returns the run and its last sample."""
    image = [f"validation.images=[{jobs.clips / '0.mp4'}]"] * (miniature == I2V)
    with watching_samples() as decoded:
        run = jobs.train(miniature, BOTH, *SAMPLES, *image, jobs.held_out(), "validation.levels=2", *overrides)
    return run, decoded[-1]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, folder_of, clips):
    jobs = Jobs(tmp_path_factory.mktemp("pair"), folder_of, clips)
    return train_and_watch(jobs, T2V, *LORA, *KEEPS, "ema.decay=0.5", "run.rehearse=true")


def card_code(folder, base):
    code = re.search(r"```python\n(.*)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    return re.sub(r"torch\.b?float16", "torch.float32", code.replace(f"path/to/{base.name}", str(base)))


def run_code(code, folder, monkeypatch):
    monkeypatch.chdir(folder)
    exec(code, names := {})
    return names["pipe"]


def error_of(pipe, pixels, clips=None):
    """The largest difference between the stock pipeline's video and `pixels`, in levels of 255."""
    arguments = {"prompt": "a kite", "negative_prompt": "", "guidance_scale": 2, "num_inference_steps": 4}
    if isinstance(pipe, diffusers.WanImageToVideoPipeline):
        arguments["image"] = Image.fromarray(video.read(clips / "0.mp4", [0], (32, 32))[0])
    pipe.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(7)
    frames = pipe(**arguments, num_frames=9, height=32, width=32, output_type="np", generator=generator).frames[0]
    return np.abs(frames * 255 - pixels).max()


def sample_at(run, step):
    return (records.sample_folder(run.dir, step) / "00.mp4").read_bytes()


def sampled(config, checkpoint, out, **options):
    sample.run(config, checkpoint and str(checkpoint), str(out), **options)
    return {path.stem: path.read_bytes() for path in out.glob("*.mp4")}


def denoiser_weights(adapter):
    parts = adapter.parts
    weights = {name: parts.weights(name, parts.empty(name)) for name in EXPERTS.values()}
    return {f"{name}.{key}": own[key] for name, own in weights.items() for key in own}


def stored_weights(folder):
    files = {name: load_file(folder / name / "diffusion_pytorch_model.safetensors") for name in EXPERTS.values()}
    return {f"{name}.{key}": tensor for name, own in files.items() for key, tensor in own.items()}


def changed(weights, base):
    return {name.partition(".")[0] for name in base if not torch.equal(weights[name], base[name])}


def without_metadata(source, path):
    path.parent.mkdir(exist_ok=True)
    save_file(load_file(source), path)
    return path


@pytest.mark.slow
def test_the_cards_code_reproduces_the_runs_sample_and_needs_each_file_in_its_place(trained, folder_of, monkeypatch):
    run, pixels = trained
    assert {path.name for path in run.export_dir.iterdir()} == {HIGH, LOW, "README.md"}
    code = card_code(run.export_dir, folder_of(T2V))
    assert "vidtune" not in code.replace(str(folder_of(T2V)), "")
    assert error_of(run_code(code, run.export_dir, monkeypatch), pixels) < 0.51

    swapped = code.replace(HIGH, "OTHER").replace(LOW, HIGH).replace("OTHER", LOW)
    only_one = ["\n".join(line for line in code.splitlines() if file not in line) for file in (HIGH, LOW)]
    for wrong in (swapped, *only_one):
        assert error_of(run_code(wrong, run.export_dir, monkeypatch), pixels) > 3


@pytest.mark.slow
def test_the_held_out_loss_is_reported_for_each_expert_over_its_own_range(trained):
    run, _ = trained
    last = records.held_out_records(run.dir)[-1]
    assert last.levels == [0.21875, 0.65625, 0.90625, 0.96875]
    line = [line for line in run.metrics if "val_loss" in line][-1]
    low, high = fmean(last.clips[0].losses[:2]), fmean(last.clips[0].losses[2:])
    reported = [line[key] for key in ("val_loss", "val_loss_high_noise", "val_loss_low_noise")]
    assert reported == pytest.approx([(low + high) / 2, high, low])


@pytest.mark.exhaustive
def test_each_experts_held_out_loss_is_what_a_run_of_its_own_measures_with_those_weights(trained, jobs):
    run, _ = trained
    line = [line for line in run.metrics if "val_loss" in line][-1]
    for name in EXPERTS:
        settings = (f"model.options.expert={name}", f"model.loras=[{run.export_dir}]", "validation.levels=2")
        alone = jobs.train(T2V, *settings, jobs.held_out(), "train.steps=1", "run.export=false")
        assert records.held_out_records(alone.dir)[0].mean == pytest.approx(line[f"val_loss_{name}"], rel=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("miniature", "settings", "kinds"),
    [
        (T2V, (*LORA, OFFLOAD), ["diffusers", "comfyui", "merged", "denoiser"]),
        (I2V, (*LORA, "select.dora=true", "memory.stream_frozen=true", OFFLOAD), ["diffusers", "merged"]),
        (I2V, (*TEMPORAL, OFFLOAD, "run.rehearse=true"), ["diffusers", "comfyui"]),
    ],
)
@pytest.mark.filterwarnings("error:::peft.*")
def test_every_format_holds_both_experts(jobs, folder_of, monkeypatch, miniature, settings, kinds):
    run, pixels = train_and_watch(jobs, miniature, *settings)
    assert error_of(diffusers.DiffusionPipeline.from_pretrained(folder_of(miniature)), pixels, jobs.clips) > 3
    for kind in kinds:
        folder = jobs.export(run, kind)
        pipe = run_code(card_code(folder, folder_of(miniature)), folder, monkeypatch)
        assert error_of(pipe, pixels, jobs.clips) < 0.51, kind
        if kind == "comfyui":
            assert list(pair_in(folder)) == list(EXPERTS.values())
    videos = sampled(run.config, run.dir, jobs.folder / "sampled")
    assert (videos["00"], videos["00-base"]) == (sample_at(run, 4), sample_at(run, 0))


@pytest.mark.exhaustive
def test_experts_that_do_not_fit_together_take_turns_and_stay_quantized(jobs, monkeypatch):
    run, _ = train_and_watch(jobs, T2V, *LORA, "precision=fp8", "run.export=false")
    one_expert = jobs.adapter(T2V).parts.size("transformer")
    monkeypatch.setattr(inference, "room_for_weights", lambda dist: 1.5 * one_expert)
    resident, call = set(), SyncedForward.call

    def call_and_look(self, use, name):
        result = call(self, use, name)
        weights = {key: model.patch_embedding.weight for key, model in self.models.items()}
        resident.add((name, *(key for key, weight in weights.items() if weight.untyped_storage().nbytes())))
        return result

    monkeypatch.setattr(SyncedForward, "call", call_and_look)
    videos = sampled(run.config, run.dir, jobs.folder / "sampled")
    assert (videos["00"], videos["00-base"]) == (sample_at(run, 4), sample_at(run, 0))
    assert resident == {(name, name) for name in EXPERTS.values()}


@pytest.mark.exhaustive
def test_each_expert_has_its_own_file_of_added_layers(jobs, monkeypatch):
    monkeypatch.syspath_prepend(FAULTS)
    run, _ = train_and_watch(jobs, T2V, *LORA, "model.adapter=own_code.Bottlenecks")
    high, low = (load_file(run.export_dir / "layers" / f"adapter_{name}.safetensors") for name in EXPERTS)
    assert largest_difference(high, low) > 0
    assert sampled(run.config, run.dir, jobs.folder / "sampled", base=False)["00"] == sample_at(run, 4)
    with pytest.raises(vidtune.UserError, match="cannot be given a strength"):
        export.run(run.config, str(run.dir), None, str(jobs.folder / "weaker"), strength=0.5)


@pytest.mark.exhaustive
def test_a_fault_in_the_second_file_is_caught(trained, jobs, monkeypatch):
    write = formats.write_lora

    def forgetting_alpha(path, lora, *rest):
        write(path, type(lora)(lora.targets, lora.rank, alpha=lora.rank) if path.name == LOW else lora, *rest)

    monkeypatch.setattr(formats, "write_lora", forgetting_alpha)
    with pytest.raises(vidtune.UserError, match="differs from the trained model"):
        jobs.export(trained[0], "diffusers")


@pytest.mark.exhaustive
def test_an_override_cannot_change_how_many_experts_a_run_trained(trained, jobs):
    with pytest.raises(vidtune.UserError, match="from a run of both experts"):
        export.run(
            jobs.config(T2V, "model.options.expert=low_noise"), str(trained[0].dir), None, str(jobs.folder / "a")
        )
    one = jobs.train(T2V, "select=lora", "train.steps=1", "run.export=false")
    with pytest.raises(vidtune.UserError, match="from a run of one expert"):
        export.run(jobs.config(T2V, BOTH), str(one.dir), None, str(jobs.folder / "b"))


@pytest.mark.exhaustive
def test_strength_averaging_and_rank_apply_to_both_experts(trained, jobs, folder_of):
    run, _ = trained
    base, (earlier, later) = stored_weights(folder_of(T2V)), map(str, run.checkpoints)

    def update(name, checkpoint, **options):
        export.run(run.config, checkpoint, "denoiser", str(jobs.folder / name), **options)
        return {key: tensor - base[key] for key, tensor in stored_weights(jobs.folder / name).items()}

    first, second = update("first", earlier), update("second", later)
    expected = {key: 0.25 * (first[key] + second[key]) for key in base}
    assert largest_difference(update("mean", later, averaged_with=[earlier], strength=0.5), expected) < 1e-6
    answer = export.run(run.config, later, None, str(jobs.folder / "cut"), rank=2, dtype="bf16")
    assert answer["held_out_loss"]["before"] == pytest.approx(records.held_out_records(run.dir)[-1].mean)
    for file in (HIGH, LOW):
        assert {min(tensor.shape) for tensor in load_file(jobs.folder / "cut" / file).values()} == {2}


@pytest.mark.exhaustive
def test_kept_pairs_are_sampled_from_either_file(trained, jobs):
    run, _ = trained
    copy = shutil.copytree(run.lora_dir, jobs.folder / "loras")
    files = sorted(copy.iterdir())
    assert [path.stem.partition("step-0000000")[2] for path in files] == [f"{n}-{e}" for n in "34" for e in EXPERTS]
    assert largest_difference(load_file(files[-1]), load_file(run.export_dir / LOW)) == 0
    videos = sampled(run.config, run.dir, jobs.folder / "grid", compared=[str(files[0]), str(files[3])])
    assert len(set(videos.values())) == 4 and {sample_at(run, 0), sample_at(run, 4)} < set(videos.values())
    files[2].unlink()
    with pytest.raises(vidtune.UserError, match="other's file of that step"):
        sampled(run.config, run.dir, jobs.folder / "half", compared=[str(files[3])])


@pytest.mark.slow
def test_the_pair_loads_back_as_a_folder_or_as_files(trained, jobs, folder_of):
    run, pixels = trained
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder_of(T2V))
    vidtune.load_lora(pipe, run.export_dir)
    assert error_of(pipe, pixels) < 0.51

    # Other trainers' files have the expert only in their names.
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder_of(T2V))
    for file in (LOW, HIGH):
        with safe_open(run.export_dir / file, "pt") as stored:
            metadata = {key: value for key, value in stored.metadata().items() if key != "expert"}
        save_file(load_file(run.export_dir / file), jobs.folder / file, metadata)
        vidtune.load_lora(pipe, jobs.folder / file)
    assert error_of(pipe, pixels) < 0.51

    # The header says which expert a file is for, whatever it is called and whichever expert trains.
    renamed = [
        shutil.copy(run.export_dir / file, jobs.folder / f"{n}.safetensors") for n, file in enumerate((LOW, HIGH))
    ]
    from_folder = denoiser_weights(jobs.adapter(T2V, f"model.loras=[{run.export_dir}]"))
    from_files = denoiser_weights(jobs.adapter(T2V, f"model.loras=[{renamed[0]},{renamed[1]}]"))
    assert largest_difference(from_folder, from_files) == 0
    assert changed(from_folder, stored_weights(folder_of(T2V))) == {"transformer", "transformer_2"}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "entry", "expert", "merged_into"),
    [
        ("style", "", "both", {"transformer", "transformer_2"}),
        ("style_low_noise", "", "both", {"transformer_2"}),
        ("style_low_noise", ",component:transformer", "both", {"transformer"}),
        ("style_low_noise", "", "high_noise", {"transformer"}),
    ],
)
def test_where_model_loras_merges_another_trainers_file(trained, jobs, folder_of, name, entry, expert, merged_into):
    file = without_metadata(trained[0].export_dir / LOW, jobs.folder / f"{name}.safetensors")
    adapter = jobs.adapter(T2V, f"model.options.expert={expert}", f"model.loras=[{{path:{file}{entry}}}]")
    assert changed(denoiser_weights(adapter), stored_weights(folder_of(T2V))) == merged_into
    assert any("by its name" in note for note in adapter.parts.notes) == (expert == "high_noise")


@pytest.mark.exhaustive
def test_two_runs_of_one_expert_are_told_apart_and_sampled_together(jobs, folder_of):
    runs = {name: jobs.train(T2V, *LORA, f"model.options.expert={name}") for name in EXPERTS}
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder_of(T2V))
    for name, run in runs.items():
        with safe_open(run.export_dir / "pytorch_lora_weights.safetensors", "pt") as file:
            assert file.metadata()["expert"] == name
        assert f"Only the {name} expert" in (run.export_dir / "README.md").read_text()
        pipe.load_lora_weights(
            run.export_dir, weight_name="pytorch_lora_weights.safetensors", load_into_transformer_2=name == "low_noise"
        )
    config = jobs.config(T2V, *SAMPLES, f"model.loras=[{','.join(str(run.export_dir) for run in runs.values())}]")
    with watching_samples() as decoded:
        sampled(config, None, jobs.folder / "together")
    assert error_of(pipe, decoded[0]) < 0.51


@pytest.mark.exhaustive
def test_select_init_continues_each_expert_from_its_own_file(trained, jobs):
    run, _ = trained
    expected = trained_weights(run, "ema")
    still = ("select=lora", "optim.lr=1e-12", "train.steps=1", "run.export=false")
    for init in (run.export_dir, max(run.lora_dir.iterdir())):
        assert (
            largest_difference(trained_weights(jobs.train(T2V, BOTH, *still, f"select.init={init}")), expected) < 1e-9
        )
    low = jobs.train(T2V, "model.options.expert=low_noise", *still, f"select.init={run.export_dir}")
    assert all(torch.allclose(value, expected[f"transformer_2.{key}"]) for key, value in trained_weights(low).items())

    lone = shutil.copy(run.export_dir / LOW, jobs.folder / "lone.safetensors")
    with pytest.raises(vidtune.UserError, match="low_noise expert only, and this run trains both"):
        jobs.train(T2V, BOTH, *still, f"select.init={lone}")
    (swapped := jobs.folder / "swapped").mkdir()
    shutil.copy(run.export_dir / LOW, swapped / HIGH)
    shutil.copy(run.export_dir / HIGH, swapped / LOW)
    for setting in (f"select.init={swapped}", f"model.loras=[{swapped}]"):
        with pytest.raises(vidtune.UserError, match="trained for the low_noise expert, by its metadata"):
            jobs.train(T2V, BOTH, *still, setting)


@pytest.mark.exhaustive
def test_convert_writes_the_pair_that_an_export_would(trained, jobs):
    run, _ = trained
    convert.run(jobs.config(T2V), str(run.export_dir), str(jobs.folder / "converted"), True, "comfyui")
    exported = pair_in(jobs.export(run, "comfyui"))
    for component, file in pair_in(jobs.folder / "converted").items():
        assert file.name == exported[component].name
        assert largest_difference(load_file(file), load_file(exported.pop(component))) == 0
    assert not exported


@pytest.mark.exhaustive
def test_two_comfyui_files_are_a_base_for_both_experts(jobs, folder_of):
    config, base = jobs.config(T2V, BOTH), stored_weights(folder_of(T2V))
    with pytest.raises(vidtune.UserError, match="Each expert gets a file of its own"):
        convert.run(config, str(folder_of(T2V)), str(jobs.folder / "one.safetensors"), False, "comfyui")
    convert.run(config, str(folder_of(T2V)), str(models := jobs.folder / "models"), False, "comfyui")
    high, low = pair_in(models).values()

    preset = ("model=wan22_a14b", BOTH)
    for given in ([f"model.path={models}"], [f"model.path={low}", f"model.components.transformer={high}"]):
        assert largest_difference(denoiser_weights(jobs.adapter(T2V, *preset, *given)), base) == 0
    with pytest.raises(vidtune.UserError, match="holds only one expert, and this job is for both"):
        jobs.adapter(T2V, *preset, f"model.path={low}")
    run = jobs.train(T2V, *preset, *LORA, f"model.path={models}")
    assert changed(stored_weights(jobs.export(run, "merged")), base) == {"transformer", "transformer_2"}


@pytest.mark.exhaustive
def test_check_holds_each_expert_to_its_own_range(jobs, monkeypatch):
    config = jobs.config(I2V, BOTH)
    assert max(one["error"] for one in check.run(config)["findings"] if one["subject"] == "noise range") == 0
    wan = type(jobs.adapter(I2V))
    objective = wan.objective

    def too_narrow(self):
        result = objective(self)
        if self.denoiser == "transformer_2":
            result.bounds = (0.0, 0.5)
        return result

    monkeypatch.setattr(wan, "objective", too_narrow)
    with pytest.raises(vidtune.UserError, match="Failed: noise range"):
        check.run(config)


@pytest.mark.exhaustive
def test_validation_on_two_ranks_is_that_of_one_process(jobs):
    # One clip and one video leave the second rank with only dummy passes, of each expert in turn.
    settings = (BOTH, *LORA, *SAMPLES, jobs.held_out(), "validation.levels=2", "ema.decay=0.5", "optim.eps=1e-3")
    alone = jobs.train(T2V, *settings)
    cases = [
        ("strategy=ddp", OFFLOAD),
        ("strategy=fsdp", "run.rehearse=true"),
        ("strategy=zero3",),
        ("strategy=fsdp", "strategy.context_parallel=2"),
    ]

    def pixels(run, step):
        return video.read(records.sample_folder(run.dir, step) / "00.mp4", [0, 0.5, 1], (32, 32)).astype(float)

    trained_by = np.abs(pixels(alone, 4) - pixels(alone, 0)).mean()
    for run in ranks.train_all([jobs.config(T2V, *settings, *case) for case in cases], jobs.folder, 2):
        ours, theirs = (records.held_out_records(one.dir)[-1] for one in (run, alone))
        assert ours.clips[0].losses == pytest.approx(theirs.clips[0].losses, rel=1e-4)
        assert np.abs(pixels(run, 4) - pixels(alone, 4)).mean() < trained_by / 3
        assert largest_difference(load_file(run.export_dir / LOW), load_file(alone.export_dir / LOW)) < 1e-3


@pytest.mark.parametrize(
    ("name", "component"),
    [
        ("wan2.2_t2v_high_noise_14B_fp8_scaled.safetensors", "transformer"),
        ("Wan2.2-I2V-A14B-LowNoise-Q8_0.gguf", "transformer_2"),
        ("styleLowNoise.safetensors", "transformer_2"),
        ("high_noise_first-step-00000010-low_noise-comfyui.safetensors", "transformer_2"),
        ("slow_noise.safetensors", None),
        ("highlights.safetensors", None),
    ],
)
def test_the_expert_in_a_files_name(name, component):
    assert named_expert(Path(name)) == component


def test_a_folder_is_a_pair_only_if_it_holds_nothing_else(tmp_path):
    files = [tmp_path / f"{step}_{name}.safetensors" for step in (1, 2) for name in EXPERTS]
    for file in files[:2]:
        file.touch()
    assert list(pair_in(tmp_path).values()) == files[:2]
    files[3].touch()
    assert pair_in(tmp_path) == {} == pair_of(files[3])
    assert list(pair_of(files[1]).values()) == files[:2]
