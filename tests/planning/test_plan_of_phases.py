"""The plan covers the rehearsal, the export and the checkpoint's buffer, and a control branch."""

import json

import pytest

import vidtune
from harness import exhaustive
from vidtune.config.validate import with_overrides
from vidtune.denoiser.experts import empty_denoiser
from vidtune.export.abridged import abridge
from vidtune.planning.export_sizes import fp32_bytes, measure_export
from vidtune.planning.plan import machine_for
from vidtune.planning.planner import Planner


@pytest.mark.slow
def test_a_step_runs_beside_a_staged_checkpoint_only_if_one_may_come_before_it(jobs):
    config = jobs.config("wan_t2v", "train.steps=50")
    planner = Planner.open(config, machine_for(config))

    def is_staged(*overrides):
        items = planner.training(with_overrides(config, overrides))
        return any(item.name == "a checkpoint, staged" for item in items)

    assert not is_staged()
    assert is_staged("checkpoint.every_steps=49")
    assert is_staged("checkpoint.every_minutes=0.0001")
    assert is_staged("validation.every_steps=10")
    assert not is_staged("validation.every_steps=10", "checkpoint.keep_best=false")
    assert not is_staged("checkpoint.every_steps=49", "checkpoint.background_gib=0")
    assert any(item.name == "a checkpoint, staged" for item in planner.held_out_loss(config))


@pytest.mark.slow
@pytest.mark.parametrize("miniature", ["wan_t2v", *exhaustive("svd_i2v", "hunyuan_t2v")])
def test_the_planned_trial_export_is_of_the_model_that_the_rehearsal_writes(jobs, miniature):
    config = jobs.config(miniature, "select=full")
    planner = Planner.open(config, machine_for(config))
    adapter, selection = planner.adapter, planner.selection
    shortened, _, _ = abridge(adapter, {}, selection)
    sizes = measure_export(adapter, planner.denoiser, planner.blocks, selection, abridged=True)
    assert sizes.writing - sizes.reading == fp32_bytes(empty_denoiser(shortened))
    assert {item.phase for item in planner.exporting(with_overrides(config, ["run.rehearse=true"]))} == {
        "rehearsing the export",
        "exporting",
    }
    assert not planner.exporting(with_overrides(config, ["run.export=false"]))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "overrides", [("select=lora", "memory.checkpointing=all"), ("select=full", "memory.checkpointing=none")]
)
def test_a_model_with_a_branch_is_traced_in_part(folder_of, tmp_path, overrides):
    for file in folder_of("wan_vace").rglob("*.json"):
        (copy := tmp_path / file.relative_to(folder_of("wan_vace"))).parent.mkdir(exist_ok=True)
        deep = {"num_layers": 24, "vace_layers": [0, 4, 8, 12, 16, 20]} if file.parent.name == "transformer" else {}
        copy.write_text(json.dumps(json.loads(file.read_text()) | deep))
    sizes = ("data.size=[128,128]", "data.frames=9")
    config = vidtune.compose("model=wan1_3b_vace", f"model.path={tmp_path}", *sizes, *overrides)
    short, whole = (Planner.open(config, machine_for(config)) for _ in range(2))
    whole._shortens = False
    guessed, traced = short.trace(config), whole.trace(config)
    assert len(guessed.segments) < 0.8 * len(traced.segments)
    peaks = [max(segment.activations for segment in trace.segments) for trace in (guessed, traced)]
    assert peaks[0] == pytest.approx(peaks[1], rel=0.01)
    assert (guessed.attention_flops, guessed.other_flops) == (traced.attention_flops, traced.other_flops)
    assert short.sizes(config) == whole.sizes(config)
