"""What is particular to HunyuanVideo: distilled guidance, two text encoders, and the layers that its original fuses."""

import json
import re
import shutil

import diffusers
import pytest
import torch
import transformers
from diffusers.loaders.single_file_utils import convert_hunyuan_video_transformer_to_diffusers
from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE
from safetensors.torch import load_file, save_file

import original_names
import vidtune
from vidtune.denoiser.attention import SMALL_SHAPE, choose_kernel
from vidtune.denoiser.batch import MicroBatch, padding_sample
from vidtune.denoiser.selection import resolve_selection
from vidtune.evaluation.adapter_check import sample_clip
from vidtune.evaluation.requests import plan_requests
from vidtune.export.abridged import abridge
from vidtune.export.exporter import predict_fixed_input
from vidtune.loading.layouts.hunyuan_video import COMFYUI_DENOISER, DENOISER
from vidtune.loading.layouts.matching import match
from vidtune.loading.parts import bundled
from vidtune.loading.random_weights import DescribedParts
from vidtune.loading.weight_files import open_weights
from vidtune.models.encoders import ModelEncoder, TokenCounter
from vidtune.models.factory import open_adapter
from vidtune.models.hunyuan_video import HunyuanVideo
from vidtune.utils.modules import CPU

MINIATURE = ("model=hunyuan_video", "model.weights=miniature")
LORA = ("select=lora", "select.rank=2", "select.alpha=1", "optim.lr=3e-2")
RELEASED_WIDTH = {"num_attention_heads": 24, "attention_head_dim": 128}


def miniature(**config):
    description = bundled("miniature", "hunyuan_t2v")
    description["parts"]["transformer"]["config"] |= config
    return HunyuanVideo(DescribedParts("the miniature", description))


def encode(caption, *overrides):
    config = vidtune.compose(*overrides)
    return ModelEncoder.create(open_adapter(config.model), config, CPU).encode_text(caption)


def test_the_stand_in_tokenizer_ends_the_instruction_where_llamas_does():
    adapter = miniature()
    preamble = DEFAULT_PROMPT_TEMPLATE["template"].partition("{}")[0]
    assert len(adapter.parts.load("tokenizer")(preamble).input_ids) == DEFAULT_PROMPT_TEMPLATE["crop_start"]
    # The end of the turn is a token too, and the instruction does not count.
    assert TokenCounter(adapter, CPU).measure("x" * 255) is None
    assert TokenCounter(adapter, CPU).measure("x" * 300) == (301, 256)


@pytest.mark.slow
def test_both_text_encoders_read_the_caption():
    kite, ball = encode("a kite", *MINIATURE), encode("a ball", *MINIATURE)
    assert kite["text_mask"].sum() == 7
    assert not torch.equal(kite["text"], ball["text"]) and not torch.equal(kite["pooled_text"], ball["pooled_text"])


def test_a_padding_sample_has_a_finite_loss():
    adapter = miniature()
    batch = MicroBatch([], padding_sample(adapter, adapter.objective()))
    assert batch.loss(adapter.parts.load("transformer"), adapter, CPU, torch.float32) == 0


def test_sampling_uses_the_pipelines_guidance_and_not_trainings():
    adapter = miniature()
    clip = sample_clip(adapter.geometry().smallest())
    assert not adapter.sampling_inputs(clip, "a kite", "", None).keys() & {"guidance_scale", "negative_prompt"}
    assert adapter.sampling_inputs(clip, "a kite", "", 4.0)["guidance_scale"] == 4


def test_a_negative_prompt_is_refused():
    config = vidtune.compose(*MINIATURE, "validation.prompts=[kite]", "validation.negative_prompt=blurred")
    with pytest.raises(vidtune.UserError, match=r"negative_prompt has no effect.*distilled"):
        plan_requests(config, open_adapter(config.model), 1, examples=None)


def test_a_kernel_that_takes_no_mask_is_refused():
    with pytest.raises(vidtune.UserError, match="takes no mask"):
        choose_kernel("xformers", SMALL_SHAPE, torch.float32, CPU, masked=miniature().masked_attention)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"image_condition_type": "token_replace"}, "HunyuanVideo-I2V"),
        ({"in_channels": 9}, "HunyuanVideo-I2V"),
        ({"guidance_embeds": False}, "takes no guidance scale"),
    ],
)
def test_another_checkpoint_is_refused(config, message):
    with pytest.raises(vidtune.UserError, match=message):
        miniature(**config)


def test_another_pipeline_is_refused_by_name(tmp_path):
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": "HunyuanVideo15Pipeline"}))
    with pytest.raises(vidtune.UserError, match=r"(?s)HunyuanVideo15Pipeline.*No built-in model"):
        open_adapter(vidtune.compose("model=hunyuan_video", f"model.path={tmp_path}").model)


def test_the_trial_export_keeps_one_block_of_each_list():
    adapter = miniature(num_layers=3)
    selection = resolve_selection(vidtune.compose(*LORA).select, adapter, adapter.parts.empty("transformer"))
    _, lora, dropped = abridge(adapter, {}, selection)
    assert dropped == ["transformer_blocks.1.", "transformer_blocks.2.", "single_transformer_blocks.1."]
    assert len(lora.targets) == 4 + 3


def test_fp8_weights_whose_scales_are_in_another_file_are_refused(tmp_path):
    for ending in ("", "_fp8", "_fp8_map"):
        torch.save({"module": {"weight": torch.ones(1)}}, tmp_path / f"mp_rank_00_model_states{ending}.pt")
    assert list(open_weights(tmp_path)) == ["weight"]
    with pytest.raises(vidtune.UserError, match=r"scales.*states_fp8_map\.pt"):
        open_weights(tmp_path / "mp_rank_00_model_states_fp8.pt")


@pytest.mark.slow
def test_the_released_folders_tokenizer_keeps_its_spaces_in_training_and_in_the_exports(jobs, folder_of, monkeypatch):
    folder = shutil.copytree(folder_of("hunyuan_t2v"), jobs.folder / "base")
    index = json.loads((folder / "model_index.json").read_text()) | {
        "tokenizer": ["transformers", "LlamaTokenizerFast"]
    }
    (folder / "model_index.json").write_text(json.dumps(index))
    expected = transformers.PreTrainedTokenizerFast.from_pretrained(folder / "tokenizer")("a red kite").input_ids
    assert encode("a red kite", "model=hunyuan_video", f"model.path={folder}")["text_mask"].sum() == len(expected) + 1

    run = jobs.train("hunyuan_t2v", *LORA, f"model.path={folder}", "train.steps=1", "train.batch_size=1")
    for export in (run.export_dir, jobs.export(run, "merged")):
        code = re.search(r"```python\n(.*)```", (export / "README.md").read_text(), re.DOTALL)[1]
        monkeypatch.chdir(export)
        exec(code.replace("path/to/base", str(folder)), names := {})
        assert names["pipe"].tokenizer("a red kite").input_ids == expected


def original_tensors(state, model, layout=DENOISER):
    """A state dict as the layout stores it. A test below holds the result against diffusers' converter."""
    parts = {}
    for name, tensor in state.items():
        parts.setdefault(layout.source(model, name).key, {})[name] = tensor
    stored = {}
    for key, tensors in parts.items():
        order = sorted(tensors, key=lambda name: ("proj_mlp" in name, "_v" in name, "_k" in name))
        joined = torch.cat([tensors[name] for name in order])
        stored[key] = torch.cat(joined.chunk(2)[::-1]) if key.startswith("final_layer.adaLN") else joined
    return stored


def test_tencents_weights_are_read_as_diffusers_converts_them():
    model = miniature(**RELEASED_WIDTH).parts.empty("transformer")
    # Each tensor keeps all its rows, which is what fusing acts on, but only one column.
    generator = torch.Generator().manual_seed(0)
    state = {name: torch.randn(len(tensor), generator=generator) for name, tensor in model.state_dict().items()}
    stored = original_tensors(state, model)
    assert not [name for name in stored if re.search(r"\.attn\.|\.ff|transformer_blocks|\.net\.|time_text", name)]
    converted = convert_hunyuan_video_transformer_to_diffusers(dict(stored))
    assert converted.keys() == state.keys()
    for name, tensor in converted.items():
        key, extract, _ = DENOISER.source(model, name)
        assert torch.equal(extract(stored[key]) if extract else stored[key], tensor), name


def test_comfyuis_repackaged_file_is_recognized():
    model = miniature().parts.load("transformer")
    stored = original_tensors(model.state_dict(), model, COMFYUI_DENOISER)
    assert {
        "double_blocks.0.img_attn.norm.query_norm.scale",
        "double_blocks.0.txt_mlp.2.weight",
        "single_blocks.1.modulation.lin.bias",
        "txt_in.c_embedder.in_layer.weight",
        "txt_in.individual_token_refiner.blocks.0.self_attn.qkv.weight",
        "txt_in.individual_token_refiner.blocks.0.mlp.0.weight",
        "guidance_in.out_layer.bias",
    } < stored.keys()
    found = match(original_names.in_memory(original_names.prefixed("model.model.", stored)), model)
    assert found.fits and all(torch.equal(found.weights[name], value) for name, value in model.state_dict().items())


def test_diffusers_reads_the_fused_lora_of_every_layer_at_the_released_width():
    adapter, generator = miniature(**RELEASED_WIDTH), torch.Generator().manual_seed(0)
    model, tensors = adapter.parts.empty("transformer"), {}
    for name, layer in model.named_modules():
        # The first two are refused. Leaving out the keys tries fused layers with a part missing.
        if isinstance(layer, torch.nn.Linear) and not re.search(r"^norm_out|refiner.*to_[qv]|to_k", name):
            tensors[f"{name}.lora_A.weight"] = torch.randn(2, 3, generator=generator)
            tensors[f"{name}.lora_B.weight"] = torch.randn(layer.out_features, 2, generator=generator)
    read = diffusers.HunyuanVideoPipeline.lora_state_dict(adapter.original_lora(tensors))

    def updates(lora, prefix=""):
        layers = [name.removesuffix(".lora_A.weight") for name in lora if ".lora_A." in name]
        products = {name: lora[f"{name}.lora_B.weight"] @ lora[f"{name}.lora_A.weight"] for name in layers}
        return {name.removeprefix(prefix): product for name, product in products.items() if product.any()}

    torch.testing.assert_close(updates(read, "transformer."), updates(tensors))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("single_transformer_blocks.0.attn.to_q", "3072 wide"),
        ("transformer_blocks.0.attn.to_out.0", "leaves out"),
        ("norm_out.linear", "norm_out.linear"),
    ],
)
def test_a_lora_that_diffusers_could_not_read_back_is_refused_for_comfyui(layer, message):
    adapter = miniature()
    outputs, inputs = adapter.parts.empty("transformer").get_submodule(layer).weight.shape
    tensors = {f"{layer}.lora_A.weight": torch.ones(1, inputs), f"{layer}.lora_B.weight": torch.ones(outputs, 1)}
    with pytest.raises(vidtune.UserError, match=f"{message}.*--format merged"):
        adapter.original_lora(tensors)


@pytest.mark.exhaustive
def test_a_comfyui_lora_loads_in_diffusers_and_back_into_training(jobs, folder_of):
    job, model, _ = jobs.live("hunyuan_t2v", *LORA, "select.patterns=['^transformer_blocks']", "run.rehearse=true")
    live = predict_fixed_input(model, job.adapter, CPU)
    file = jobs.export(job.run, "comfyui") / "comfyui_lora.safetensors"
    assert load_file(file)["diffusion_model.double_blocks.0.img_attn_qkv.lora_B.weight"].shape == (96, 6)

    pipe = diffusers.HunyuanVideoPipeline.from_pretrained(folder_of("hunyuan_t2v"))
    assert not torch.allclose(predict_fixed_input(pipe.transformer, job.adapter, CPU), live, atol=1e-2)
    pipe.load_lora_weights(file.parent, weight_name=file.name)
    merged = jobs.adapter("hunyuan_t2v", f"model.loras=[{{path:{file}}}]").parts.load("transformer")
    _, continued, _ = jobs.live("hunyuan_t2v", "select=lora", f"select.init={file}", "optim.lr=1e-12")
    for loaded in (pipe.transformer, merged, continued):
        torch.testing.assert_close(predict_fixed_input(loaded, job.adapter, CPU), live, atol=1e-4, rtol=1e-4)


@pytest.mark.exhaustive
def test_a_lora_of_every_linear_layer_loads_in_diffusers(jobs, folder_of):
    job, model, _ = jobs.live("hunyuan_t2v", *LORA, "select.patterns=[.]")
    pipe = diffusers.HunyuanVideoPipeline.from_pretrained(folder_of("hunyuan_t2v"))
    pipe.load_lora_weights(job.run.export_dir, weight_name="pytorch_lora_weights.safetensors")
    outputs = [predict_fixed_input(one, job.adapter, CPU) for one in (pipe.transformer, model)]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)


@pytest.mark.exhaustive
def test_tencents_release_trains_as_the_folder_does(jobs, folder_of):
    folder, release = folder_of("hunyuan_t2v"), jobs.folder / "hunyuan-video-t2v-720p"
    pipe = diffusers.HunyuanVideoPipeline.from_pretrained(folder)
    for name in ("transformers", "vae"):
        (release / name).mkdir(parents=True)
    denoiser = original_tensors(pipe.transformer.state_dict(), pipe.transformer)
    torch.save({"module": denoiser}, release / "transformers" / "mp_rank_00_model_states.pt")
    torch.save(pipe.vae.state_dict(), release / "vae" / "pytorch_model.pt")
    llama = jobs.folder / "llava_llama3.safetensors"
    save_file(original_names.prefixed("model.", pipe.text_encoder.state_dict()), llama)
    rest = [f"model.components.{name}={folder / name}" for name in ("tokenizer", "text_encoder_2", "tokenizer_2")]
    own = [f"model.path={release}", f"model.components.text_encoder={llama}", *rest]
    runs = [jobs.train("hunyuan_t2v", *LORA, *source) for source in ([], own)]
    assert [line["loss"] for line in runs[1].metrics] == pytest.approx([line["loss"] for line in runs[0].metrics])


@pytest.mark.exhaustive
@pytest.mark.parametrize("frames", [17, 21, 25, 29])
def test_a_clip_that_the_vae_cuts_in_time_has_the_stated_shape(frames):
    adapter, bucket = miniature(), vidtune.Bucket(frames, 32, 32)
    sample = adapter.encode_video({"vae": adapter.parts.load("vae")}, sample_clip(bucket))
    assert sample["mean"].shape[1:] == adapter.shapes(bucket)["mean"]
