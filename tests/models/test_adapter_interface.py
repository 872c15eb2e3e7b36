"""The types that an outside adapter imports, and the hooks through which sampling and export ask the adapter."""

import re
import sys

import pytest
import torch
from safetensors import safe_open

import vidtune
from harness import ROOT
from vidtune.denoiser.lora import FILE_NAME, Lora
from vidtune.denoiser.selection import Selection
from vidtune.evaluation.adapter_check import sample_clip
from vidtune.evaluation.pipeline import StockPipeline
from vidtune.evaluation.requests import SampleRequest
from vidtune.export.formats import choose_format
from vidtune.loading.parts import bundled
from vidtune.loading.random_weights import DescribedParts
from vidtune.models.easyanimate import EasyAnimate
from vidtune.models.encoders import LazyParts
from vidtune.models.svd import SVD
from vidtune.models.wan import Wan
from vidtune.runs.records import SampleVideo
from vidtune.utils.modules import CPU


def miniature(name):
    return DescribedParts(name, bundled("miniature", name))


def sampling_inputs(adapter, guidance):
    return adapter.sampling_inputs(sample_clip(adapter.geometry().smallest()), "a kite", "blurred", guidance)


def test_the_types_in_an_adapters_signatures_are_public():
    assert {"Config", "Encoders", "Mix", "Parts", "Shapes", "Tensors"} <= set(vidtune.__all__)
    assert isinstance(vidtune.compose(), vidtune.Config)
    assert isinstance(miniature("wan_t2v"), vidtune.Parts)
    assert vidtune.FlowMatching().target(0.5) == vidtune.Mix(clean=-1.0, noise=1.0)
    assert vidtune.Tensors == dict[str, torch.Tensor]
    assert vidtune.Shapes == dict[str, tuple[int, ...]]
    assert vidtune.Encoders is sys.modules[vidtune.Adapter.__module__].Encoders


def test_the_example_needs_only_public_names():
    source = (ROOT / "examples" / "ltx" / "vidtune_ltx.py").read_text(encoding="utf-8")
    assert not re.search(r"\bAny\b|(from|import) vidtune\.", source)


def test_the_documented_objective_predicts_the_noise():
    page = (ROOT / "docs" / "adding-a-model.md").read_text(encoding="utf-8")
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "class Epsilon" in block]
    namespace = {}
    exec(code, namespace)
    scheduler = miniature("cogvideox_t2v").load("scheduler")
    objective = namespace["EpsilonPrediction"](scheduler.alphas_cumprod)
    clean, noise = torch.randn(2, 8, generator=torch.Generator().manual_seed(0))
    expected = scheduler.add_noise(clean, noise, torch.tensor([objective.timestep(0.3)]))
    torch.testing.assert_close(objective.input(0.3).of(clean, noise), expected)
    assert torch.equal(objective.target(0.3).of(clean, noise), noise)


def test_sampling_passes_the_negative_prompt_and_the_guidance_scale():
    adapter = Wan(miniature("wan_t2v"))
    inputs = sampling_inputs(adapter, 0.0)
    assert (inputs["prompt"], inputs["negative_prompt"], inputs["guidance_scale"]) == ("a kite", "blurred", 0.0)
    assert "guidance_scale" not in sampling_inputs(adapter, None)


def test_sampling_sets_the_top_of_a_guidance_ramp_and_leaves_the_pipelines_own_noise():
    inputs = sampling_inputs(SVD(miniature("svd_i2v")), 2.5)
    assert inputs["max_guidance_scale"] == 2.5
    assert not inputs.keys() & {"guidance_scale", "negative_prompt", "noise_aug_strength"}


def test_sampling_gives_an_inpainting_model_only_the_first_frame():
    mask = sampling_inputs(EasyAnimate(miniature("easyanimate_inpaint"), masks={"box": 1}), None)["mask_video"]
    assert (mask[:, :, 0] == 0).all()
    assert (mask[:, :, 1:] == 255).all()


def test_the_pipeline_is_called_with_an_adapters_own_sampling_inputs():
    class ShortPrompts(Wan):
        def sampling_inputs(self, clip, prompt, negative_prompt, guidance):
            return super().sampling_inputs(clip, prompt, negative_prompt, guidance) | {"max_sequence_length": 7}

    adapter = ShortPrompts(miniature("wan_t2v"))
    pipeline = StockPipeline(adapter, CPU, progress=False)
    pipeline.build_stubs()
    request = SampleRequest(SampleVideo("00.mp4", "a kite", None, 0, 8), sample_clip(adapter.geometry().smallest()))
    embeddings = {}
    pipeline.record(request, embeddings, "text", LazyParts(adapter, CPU))
    lengths = {key: tensor.shape[1] for key, tensor in embeddings.items()}
    assert lengths == {"encode_prompt.0.0": 7, "encode_prompt.0.1": 7}


class RenamedWan(Wan):
    lora_prefix = "dit"


@pytest.mark.parametrize(
    ("adapter_class", "name", "options", "prefix"),
    [
        (Wan, "wan_t2v", {}, "transformer"),
        (Wan, "wan_t2v_two_experts", {"expert": "low_noise"}, "transformer"),
        (SVD, "svd_i2v", {}, "unet"),
        (RenamedWan, "wan_t2v", {}, "dit"),
    ],
)
def test_a_lora_files_keys_start_with_the_adapters_prefix(tmp_path, adapter_class, name, options, prefix):
    trained = Selection([], lora=Lora(["to_q"], rank=1, alpha=1), initial={"to_q.lora_A.weight": torch.ones(1, 2)})
    choose_format(None, adapter_class(miniature(name), **options), trained).write(tmp_path)
    with safe_open(tmp_path / FILE_NAME, "pt") as file:
        assert list(file.keys()) == [f"{prefix}.to_q.lora_A.weight"]
