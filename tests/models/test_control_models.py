"""EasyAnimate Control and CogVideoX-Fun: the folders that they accept, the repaired pipeline, and the model card."""

import json
import re
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import miniatures
import vidtune
from harness import exhaustive, write_clip
from miniatures import NEED_CONTROL
from vidtune.distributed.context import DistContext
from vidtune.evaluation.adapter_check import sample_clip
from vidtune.evaluation.pipeline import StopPipeline
from vidtune.export.exporter import predict_fixed_input
from vidtune.loading.parts import bundled
from vidtune.loading.random_weights import DescribedParts
from vidtune.models.encoders import LazyParts
from vidtune.models.factory import adapter_around, open_adapter
from vidtune.training.dataset import TrainingDataset
from vidtune.utils.modules import CPU, relative_error


def adapter_for(preset, miniature, pipeline=None, **transformer):
    """The preset's adapter around a miniature, whose index names `pipeline` and whose denoiser has other settings."""
    description = bundled("miniature", miniature)
    description["pipeline"] = pipeline or description["pipeline"]
    description["parts"]["transformer"]["config"] |= transformer
    return adapter_around(DescribedParts("FOLDER", description), vidtune.compose(f"model={preset}").model)


@pytest.mark.parametrize(
    ("miniature", "named", "wrong_preset"),
    [
        ("cogvideox_control", "CogVideoXFunControlPipeline", "cogvideox5b_i2v"),
        ("cogvideox_control", "CogVideoXPipeline", "cogvideox5b"),
        ("cogvideox_control", "CogVideoX_Fun_Pipeline_Control", "wan1_3b"),
        ("easyanimate_control", "EasyAnimateControlPipeline", "easyanimate12b"),
        ("easyanimate_control", "EasyAnimateInpaintPipeline", "easyanimate12b_inp"),
    ],
)
def test_a_control_model_is_known_whatever_its_index_names(miniature, named, wrong_preset):
    preset = miniatures.preset(miniature)
    pipeline = adapter_for(preset, miniature, named).pipeline_class()
    assert pipeline.__name__ == bundled("miniature", miniature)["pipeline"]
    with pytest.raises(vidtune.UserError, match=rf"Use one of model={preset}\.$"):
        adapter_for(wrong_preset, miniature, named)


@pytest.mark.parametrize(
    ("preset", "miniature", "changes", "message"),
    [
        ("cogvideox5b_fun_control", "cogvideox_i2v", {}, "cogvideox5b_i2v"),
        ("easyanimate12b_control", "easyanimate_inpaint", {}, "easyanimate12b_inp"),
        ("cogvideox5b_fun_control", "cogvideox_control", {"patch_size_t": 2}, "built on CogVideoX 1.5"),
        ("cogvideox5b", "cogvideox_t2v", {"in_channels": 9}, "CogVideoX-Fun's inpainting models"),
        ("easyanimate12b_control", "easyanimate_control", {"in_channels": 14}, "camera control"),
    ],
)
def test_a_relative_that_does_not_fit_is_refused(preset, miniature, changes, message):
    with pytest.raises(vidtune.UserError, match=message):
        adapter_for(preset, miniature, **changes)


@pytest.mark.parametrize("family", ["cogvideox", "easyanimate"])
def test_a_dataset_with_controls_is_told_which_preset_takes_them(jobs, capsys, family):
    config = jobs.config(f"{family}_t2v", f"data.path={jobs.controlled()}")
    TrainingDataset.open(config, open_adapter(config.model), DistContext.initialize()).describe()
    assert f"model={miniatures.preset(f'{family}_control')}." in "".join(capsys.readouterr())


def test_the_repaired_pipeline_runs_with_its_defaults_and_decodes_as_the_one_for_text_does(folder_of):
    pipe = miniatures.stock_pipeline("easyanimate_control", folder_of("easyanimate_control"))
    plain = diffusers.EasyAnimatePipeline(**pipe.components)
    # Both start from the same noise, so with a denoiser that predicts no change they decode the same latents.
    pipe.transformer.forward = lambda latents, *args, **kwargs: (torch.zeros_like(latents),)
    arguments = {"num_frames": 5, "height": 32, "width": 32, "num_inference_steps": 1, "output_type": "pt"}
    arguments["latents"] = torch.randn(1, 4, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    ours = pipe("a kite", **arguments).frames
    stock = plain("a kite", negative_prompt="", **arguments).frames
    assert stock.std() > 0.01
    torch.testing.assert_close(ours, stock)


def test_a_still_is_given_no_reference_as_in_the_pipeline():
    adapter = adapter_for("easyanimate12b_control", "easyanimate_control")
    encoders, clip = LazyParts(adapter, CPU), sample_clip(vidtune.Bucket(1, 32, 32), inputs=adapter.inputs)
    pipe, given = adapter.pipeline({name: encoders[name] for name in adapter.parts.names}), {}

    def record(*args, **kwargs):
        given.update(kwargs)
        raise StopPipeline

    pipe.transformer.forward = record
    with pytest.raises(StopPipeline):
        pipe(**adapter.pipeline_inputs(clip, "a kite", 0))
    sample = adapter.encode_condition(encoders, clip, None)
    torch.testing.assert_close(torch.cat([sample["control"], sample["reference"]], dim=1), given["control_latents"][:1])


def test_a_reference_is_cropped_and_not_stretched():
    adapter = adapter_for("easyanimate12b_control", "easyanimate_control")
    clip = sample_clip(vidtune.Bucket(5, 32, 32), inputs=adapter.inputs)
    wide = torch.randint(256, (32, 64, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    clip = vidtune.Clip(clip.pixels, 8, inputs={**clip.inputs, "reference": (wide,)})
    fitted = adapter.pipeline_inputs(clip, "", 0)["ref_image"]
    torch.testing.assert_close(fitted[0, :, 0].permute(1, 2, 0), wide[:, 16:48] / 255)


@pytest.mark.parametrize("miniature", exhaustive(*NEED_CONTROL))
def test_the_cards_code_makes_a_video_from_every_format(jobs, folder_of, monkeypatch, tmp_path, miniature):
    # This base's index names the text-to-video pipeline, which would raise on these channels.
    base = shutil.copytree(folder_of(miniature), tmp_path / "base")
    index = json.loads((base / "model_index.json").read_text())
    true_name, index["_class_name"] = index["_class_name"], re.sub("(Fun)?Control", "", index["_class_name"])
    (base / "model_index.json").write_text(json.dumps(index))
    job, model, _ = jobs.live(miniature, f"model.path={base}", "select=lora", "optim.lr=3e-2")
    live = predict_fixed_input(model, job.adapter, CPU)

    for kind in ("diffusers", "denoiser", "merged"):
        folder = jobs.export(job.run, kind)
        write_clip(folder / "control.mp4", None, frames=12, size=(48, 64))
        Image.new("RGB", (50, 40), "teal").save(folder / "reference.png")
        code = re.search(r"```python\n(.*)```", (folder / "README.md").read_text(), re.DOTALL)[1]
        code = code.replace("path/to/base", str(base)).replace("= pipe(", "= pipe(num_inference_steps=2,")
        monkeypatch.chdir(folder)
        exec(code, names := {})
        assert np.stack(names["frames"]).shape == (9, 32, 32, 3)
        loading = code.partition("\n\n")[0]
        exec(loading.replace("torch.bfloat16", "torch.float32"), names := {})
        assert relative_error(predict_fixed_input(names["pipe"].transformer, job.adapter, CPU), live) < 1e-5, kind
    assert json.loads((folder / "model_index.json").read_text())["_class_name"] == true_name
