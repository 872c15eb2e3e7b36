"""VACE's control branch is a second stack of blocks: selecting it, sharding it, planning it and loading it."""

import json
import shutil

import lora_files
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import original_names
import ranks
import vidtune
from gradients import Step
from harness import largest_difference, moved, trained_weights, write_clip
from vidtune.denoiser.build import find_blocks
from vidtune.denoiser.selection import resolve_selection
from vidtune.export.abridged import abridge
from vidtune.models.factory import open_adapter
from vidtune.planning.plan import machine_for
from vidtune.planning.planner import Planner
from vidtune.planning.tracing import Tracer

BRANCH_1_3B, WHOLE_1_3B = 734_975_232, 2_153_972_032


def selected(*overrides, weights="miniature"):
    config = vidtune.compose("model=wan1_3b_vace", f"model.weights={weights}", *overrides)
    adapter = open_adapter(config.model)
    model = adapter.parts.empty(adapter.denoiser)
    return adapter, model, resolve_selection(config.select, adapter, model)


def controlled_clips(folder):
    """Three clips: one with a control, one with a mask and one with both. Each has a reference image."""
    rows = []
    for number, names in enumerate([["control"], ["mask"], ["control", "mask"]]):
        row = {name: f"{name}{number}.mp4" for name in ("video", *names)}
        for seed, file in enumerate(row.values()):
            write_clip(folder / file, None, size=(48, 48), seed=3 * number + seed)
        Image.new("RGB", (24, 40), (80 * number, 30, 200)).save(folder / f"subject{number}.png")
        rows.append(row | {"caption": f"clip {number}", "reference": f"subject{number}.png"})
    (folder / "clips.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "data=manifest", f"data.path={folder / 'clips.jsonl'}", "model.options.references=1"


@pytest.mark.parametrize(
    ("overrides", "count"),
    [
        ([], BRANCH_1_3B),
        (["select.group=base"], WHOLE_1_3B - BRANCH_1_3B),
        (["select.group=all"], WHOLE_1_3B),
    ],
)
@pytest.mark.exhaustive
def test_a_full_fine_tune_trains_the_branch_unless_another_group_is_named(overrides, count):
    _, model, selection = selected(*overrides, weights="random")
    assert sum(model.get_parameter(name).numel() for name in selection.parameters) == count


@pytest.mark.parametrize(
    ("overrides", "stacks", "note"),
    [
        ([], {"vace_blocks"}, "select=lora adapts the control branch"),
        (["select.group=base"], {"blocks"}, "select=lora adapts the base model"),
        (["select.patterns=[attn1]"], {"blocks", "vace_blocks"}, ""),
        (["select.patterns=[attn1]", "select.group=branch"], {"vace_blocks"}, "The other groups are base, all"),
    ],
)
def test_a_lora_goes_on_the_branch_unless_patterns_or_a_group_say_otherwise(overrides, stacks, note):
    _, _, selection = selected("select=lora", *overrides)
    assert {name.partition(".")[0] for name in selection.lora.targets} == stacks
    assert note in " ".join(selection.notes)


@pytest.mark.parametrize("setting", ["precision=nf4", "memory.stream_frozen=true"])
def test_the_frozen_base_can_be_quantized_or_swapped_unless_it_trains_too(setting):
    assert vidtune.compose("model=wan14b_vace", setting).select.group == "branch"
    with pytest.raises(vidtune.UserError, match=r"[Nn]othing"):
        vidtune.compose("model=wan14b_vace", setting, "select.group=all")


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["fp8", "nf4"])
def test_the_branch_trains_in_full_on_a_quantized_base(jobs, precision):
    settings = (*controlled_clips(jobs.folder), f"precision={precision}", "run.rehearse=true")
    _, model, before = jobs.live("wan_vace", *settings)
    assert moved(model, before) == {name for name in before if name.startswith("vace_")}
    quantized = {name for name, value in model.named_parameters() if type(value) is not torch.nn.Parameter}
    assert {name.partition(".")[0] for name in quantized} == {"blocks"}


@pytest.mark.exhaustive
def test_two_ranks_equal_one_process(jobs):
    common = (*controlled_clips(jobs.folder), "data.size=[48,48]", "train.batch_size=3", "optim.eps=1e-4")
    common += ("run.export=false", f"data.cache_dir={jobs.folder / 'cache'}")
    # DeepSpeed would keep all of a miniature's tensors gathered.
    zero3 = ("strategy=zero3", "strategy.deepspeed.zero_optimization.stage3_param_persistence_threshold=0")
    cases = [
        ("select=full", *zero3),
        ("select=lora", *zero3),
        ("select=lora", "strategy=fsdp"),
        ("select=full", "strategy=fsdp", "strategy.context_parallel=2"),
        ("select.group=all", "strategy=ddp", "strategy.context_parallel=2"),
    ]
    alone = {select: jobs.train("wan_vace", *common, select) for select in {case[0] for case in cases}}
    runs = ranks.train_all([jobs.config("wan_vace", *common, *case) for case in cases], jobs.folder, 2)
    for case, run in zip(cases, runs, strict=True):
        expected = [line["grad_norm"] for line in alone[case[0]].metrics]
        assert [line["grad_norm"] for line in run.metrics] == pytest.approx(expected, rel=1e-4), case
        assert largest_difference(trained_weights(run), trained_weights(alone[case[0]])) < 5e-6, case


@pytest.mark.exhaustive
def test_the_plan_of_a_deep_model_holds_what_real_tensors_do(jobs, folder_of):
    """Most blocks of a plain stack are left out of a trace, which here would leave hints unused."""
    folder = shutil.copytree(folder_of("wan_vace"), jobs.folder / "deep")
    file = folder / "transformer" / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"num_layers": 14, "vace_layers": list(range(0, 14, 2))}))
    settings = (f"model.path={folder}", "model.weights=random", "model.options.references=1", "data.size=[64,64]")
    config = jobs.config("wan_vace", *settings, "select=lora")
    step = Step(config)
    batch = step.batch()
    batch.tensors["text"][:, 20:] = 0  # Wan pads its captions with zeros.
    with Tracer(gpu=False) as real:
        batch.loss(step.model, step.adapter, step.device, step.dtypes.compute).backward()
    trace = Planner.open(config, machine_for(config)).trace(config)
    assert trace.other_flops == pytest.approx(real.other_flops, rel=0.01)


@pytest.mark.parametrize(
    ("overrides", "blocks"),
    [([], {"blocks.0", "vace_blocks.0"}), (["select.patterns=[vace_blocks.1]"], None)],
)
def test_the_trial_export_keeps_a_block_that_trains(overrides, blocks):
    adapter, model, selection = selected("select=lora", *overrides)
    abridged, lora, _ = abridge(adapter, {}, selection)
    assert lora.targets
    kept = find_blocks(abridged.parts.empty(adapter.denoiser), adapter)
    assert kept.keys() == (blocks or find_blocks(model, adapter).keys())


@pytest.mark.parametrize(("miniature", "only"), [("wan_vace", ""), ("wan_vace", "vace_"), ("wan_flf", "")])
def test_a_file_with_the_original_names_is_read_even_if_it_holds_only_the_branch(jobs, folder_of, miniature, only):
    base = lora_files.stored(folder_of(miniature))
    tuned = {name: tensor + name.startswith(only) for name, tensor in base.items()}
    original = {name: tensor for name, tensor in original_names.wan_denoiser(tuned).items() if name.startswith(only)}
    save_file(original, file := jobs.folder / "tuned.safetensors")
    parts = jobs.adapter(miniature, f"model.components.transformer={file}").parts
    assert largest_difference(dict(parts.weights("transformer", parts.empty("transformer"))), tuned) == 0


@pytest.mark.parametrize(
    "template", ["diffusion_model.{}.lora_{}.weight", "{}.lora_{}.default.weight", "pipe.vace.{}.lora_{}.weight"]
)
def test_another_trainers_lora_of_the_branch_is_continued(tmp_path, template):
    layers = {
        "vace_blocks.0.before_proj": "vace_blocks.0.proj_in",
        "vace_blocks.1.self_attn.q": "vace_blocks.1.attn1.to_q",
        "vace_blocks.1.after_proj": "vace_blocks.1.proj_out",
    }
    shapes = {"A": (4, 24), "B": (24, 4)}
    tensors = {template.format(layer, side): lora_files.noise(*shapes[side]) for layer in layers for side in shapes}
    file = lora_files.write(tmp_path / "lora.safetensors", tensors)
    _, _, selection = selected("select=lora", f"select.init={file}")
    assert set(selection.lora.targets) == set(layers.values())
