"""`Adapter.adjust` gives Wan, CogVideoX and EasyAnimate faster blocks, which must compute what diffusers' own do."""

import inspect

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from gradients import Step, relative_difference
from harness import exhaustive
from vidtune.denoiser.attention import route_attention
from vidtune.denoiser.build import find_blocks, trainable_parameters
from vidtune.models.processors import Processor
from vidtune.models.wan_blocks import MERGED_LENGTH, TEXT_LENGTH
from vidtune.types import Bucket
from vidtune.utils import randomness
from vidtune.utils.torch_compat import map_tensors

FAMILIES = ["wan_t2v", "cogvideox_t2v", "easyanimate_t2v"]
VARIANTS = ["wan_flf", "wan_ti2v_image", "wan_vace", "cogvideox_t2v_sincos", "cogvideox_i2v_1_5"]
VARIANTS += ["easyanimate_inpaint_12b"]


def fast_and_stock(adapter):
    fast, stock = (adapter.parts.load_model(adapter.denoiser, torch.float32).requires_grad_() for _ in range(2))
    adapter.adjust(fast)
    assert all(isinstance(processor, Processor) for processor in processors(fast))
    assert not any(isinstance(processor, Processor) for processor in processors(stock))
    return fast, stock


def processors(model):
    return [module.processor for module in model.modules() if hasattr(module, "processor")]


def inputs_of(adapter, caption_lengths=(None, None)):
    generator = randomness.generator("inputs")
    patch = adapter.geometry().size_multiple
    shapes = adapter.shapes(Bucket(9, 2 * patch, 3 * patch))
    sample = {name: torch.randn(2, *shape, generator=generator) for name, shape in shapes.items()}
    for text, length in zip(sample["text"], caption_lengths, strict=True):
        if length is not None:
            text[length:] = 0
    noisy = adapter.clean_latents(sample, generator)
    return adapter.denoiser_inputs(noisy, torch.tensor([300.0, 800.0]), sample, torch.float32)


def results_of(model, inputs):
    """The output, and the gradient of the text and of each weight."""
    model.zero_grad()
    text = inputs["encoder_hidden_states"].clone().requires_grad_()
    output = model(**inputs | {"encoder_hidden_states": text}, return_dict=False)[0]
    output.backward(torch.randn(output.shape, generator=randomness.generator("gradient")).to(output))
    weights = {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}
    return {"output": output.detach(), "text": text.grad, **weights}


def assert_same_results(fast, stock, inputs):
    """Each result must be about as near to that of the stock model in fp64 as the stock model's own is in fp32."""
    found, rounded = results_of(fast, inputs), results_of(stock, inputs)
    exact = results_of(stock.double(), map_tensors(torch.Tensor.double, inputs))
    assert found.keys() == exact.keys()
    for name, value in exact.items():
        assert (found[name] - value).norm() <= 10 * (rounded[name] - value).norm() + 1e-5 * value.norm(), name


def record_key_lengths(model):
    lengths = set()

    def kernel(query, key, value, **options):
        lengths.add(key.shape[2])
        return scaled_dot_product_attention(query, key, value, **options)

    route_attention(model, lambda name: kernel if name.startswith("blocks.") and name.endswith("attn2") else None)
    return lengths


@pytest.mark.slow
@pytest.mark.parametrize("miniature", [*FAMILIES, *exhaustive(*VARIANTS)])
def test_the_fast_blocks_give_the_stock_outputs_and_gradients(jobs, miniature):
    adapter = jobs.adapter(miniature)
    assert_same_results(*fast_and_stock(adapter), inputs_of(adapter))


@pytest.mark.parametrize(
    ("miniature", "captions", "keys"),
    [
        ("wan_t2v", (0, MERGED_LENGTH - 1), MERGED_LENGTH),
        ("wan_t2v", (5, MERGED_LENGTH), TEXT_LENGTH),
        *(pytest.param(name, (5, 9), MERGED_LENGTH, marks=pytest.mark.exhaustive) for name in VARIANTS[:3]),
    ],
)
def test_wan_merges_the_padding_if_every_caption_is_short(jobs, miniature, captions, keys):
    adapter = jobs.adapter(miniature)
    fast, stock = fast_and_stock(adapter)
    lengths = record_key_lengths(fast)
    assert_same_results(fast, stock, inputs_of(adapter, captions))
    assert max(lengths) == keys


def test_the_padding_is_not_merged_if_a_hook_may_tell_its_tokens_apart(jobs):
    adapter = jobs.adapter("wan_t2v")
    fast, stock = fast_and_stock(adapter)
    for model in (fast, stock):
        layer = model.blocks[0].attn2.to_v
        layer.register_forward_hook(lambda _, __, output: output + torch.arange(output.shape[1])[:, None] / 100)
    assert_same_results(fast, stock, inputs_of(adapter, (5, 9)))


@pytest.mark.parametrize(
    ("setting", "keys"), [("select.dropout=0", MERGED_LENGTH), ("select.dropout=0.1", TEXT_LENGTH)]
)
def test_the_padding_is_not_merged_under_lora_dropout(jobs, setting, keys):
    step = Step(jobs.config("wan_t2v", "select=lora", setting))
    lengths = set()
    step.model.blocks[0].attn2.norm_k.forward = lambda key: lengths.add(key.shape[1]) or key
    step.model(**inputs_of(step.adapter, (5, 9)))
    assert lengths == {keys}


@pytest.mark.parametrize("miniature", [*FAMILIES, *exhaustive("wan_ti2v_image")])
def test_a_block_takes_any_subset_of_the_tokens_with_their_tables(jobs, miniature):
    adapter = jobs.adapter(miniature)
    models, plan, calls = fast_and_stock(adapter), adapter.token_plan(), []
    fast, stock = (next(iter(find_blocks(model, adapter).values())) for model in models)
    hook = stock.register_forward_pre_hook(lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True)
    models[1](**inputs_of(adapter, (5, 9)))
    hook.remove()
    arguments = inspect.signature(stock.forward).bind(*calls[0][0], **calls[0][1]).arguments
    kept = torch.tensor([7, 2, 11, 3, 16])
    for name, axis in {"hidden_states": 1, **plan.tables}.items():
        arguments[name] = map_tensors(lambda table, axis=axis: table.index_select(axis, kept), arguments[name])
    torch.testing.assert_close(fast(**arguments), stock(**arguments), rtol=1e-4, atol=1e-5)


def test_a_processor_that_the_user_has_set_is_kept(jobs):
    adapter = jobs.adapter("wan_t2v")
    fast, stock = (adapter.parts.load_model(adapter.denoiser, torch.float32).requires_grad_() for _ in range(2))
    own = type("Own", (type(stock.blocks[0].attn2.processor),), {})()
    fast.blocks[0].attn2.set_processor(own)
    adapter.adjust(fast)
    assert fast.blocks[0].attn2.processor is own
    assert_same_results(fast, stock, inputs_of(adapter, (5, 9)))


def training_gradients(config, device):
    step = Step(config, device)
    batch = step.batch()
    batch.tensors["text"][:, 9:] = 0
    batch.loss(step.model, step.adapter, step.device, step.dtypes.compute).backward()
    return {name: value.grad for name, value in trainable_parameters(step.model).items()}


ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.mark.parametrize("miniature", FAMILIES)
@pytest.mark.parametrize(
    ("device", "settings", "tolerance"),
    [
        pytest.param("cpu", ["precision=bf16"], 0.05, marks=pytest.mark.exhaustive, id="bf16"),
        pytest.param("cpu", ["speed.compile=true"], 1e-4, marks=pytest.mark.exhaustive, id="compiled"),
        pytest.param("cuda", ["precision=bf16"], 0.05, marks=ON_GPU, id="cuda-bf16"),
        pytest.param("cuda", ["precision=bf16", "speed.compile=true"], 0.05, marks=ON_GPU, id="cuda-compiled"),
    ],
)
def test_training_gets_the_gradients_of_the_stock_blocks_in_fp32(
    jobs, monkeypatch, miniature, device, settings, tolerance
):
    found = training_gradients(jobs.config(miniature, "select=lora", *settings), device)
    monkeypatch.setattr(type(jobs.adapter(miniature)), "adjust", lambda self, model: None)
    expected = training_gradients(jobs.config(miniature, "select=lora", "precision=fp32"), device)
    assert relative_difference(found, expected) < tolerance
