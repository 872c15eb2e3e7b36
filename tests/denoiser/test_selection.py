import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import vidtune
from harness import largest_difference, moved, product, trained_weights
from miniatures import FAMILIES
from vidtune.denoiser.selection import resolve_selection
from vidtune.models.factory import open_adapter


def selected(config):
    adapter = open_adapter(config.model)
    model = adapter.parts.empty(adapter.denoiser)
    return resolve_selection(config.select, adapter, model), dict(model.named_parameters())


@pytest.mark.parametrize(("group", "released"), [("temporal", 397_620_480), ("temporal_all", 656_076_838)])
def test_svds_temporal_groups_are_its_temporal_layers(group, released):
    config = vidtune.compose("model=svd", "model.weights=random", "select=temporal", f"select.group={group}")
    selection, parameters = selected(config)
    inert = [name for name in parameters if re.search(r"temporal_transformer_blocks\.0\.(norm2|attn2\.to_[qk])", name)]
    assert sum(parameters[name].numel() for name in (*selection.parameters, *inert)) == released


@pytest.mark.slow
def test_temporal_is_self_attention_elsewhere_and_says_so(jobs, capsys):
    run = jobs.train("wan_t2v", "select=temporal")
    assert {name.split(".")[2] for name in trained_weights(run)} == {"attn1"}
    said = capsys.readouterr().out
    assert "no layers for time alone" in said and re.search(r"blocks\.\*\.attn1 +full +4,896", said)


def test_regex_has_exclusions_and_a_rate_for_each_pattern(jobs):
    patterns = r"select.patterns=[{pattern:'blocks\.0\.attn1',lr:1e-2,exclude:[norm]},'attn1|ffn']"
    settings = ("select.exclude=[bias]", "train.steps=1", "optim.weight_decay=0", "optim.eps=1e-12")
    _, model, before = jobs.live("wan_t2v", "select=regex", patterns, *settings)
    assert moved(model, before) == {name for name in before if re.search("attn1|ffn", name) and "bias" not in name}
    for name, rate in {"0.attn1.to_q": 1e-2, "0.attn1.norm_q": 1e-3, "1.attn1.to_q": 1e-3, "0.ffn.net.2": 1e-3}.items():
        # Adam's first step moves each weight by exactly its rate.
        change = model.get_parameter(f"blocks.{name}.weight").detach() - before[f"blocks.{name}.weight"]
        assert float(change.abs().max()) == pytest.approx(rate, rel=1e-2)


@pytest.mark.parametrize(
    ("miniature", "overrides", "message"),
    [
        ("wan_t2v", "select=regex select.patterns=[attn1,atn2]", r"'atn2' matches no parameter. Nearest: \S+attn2"),
        ("wan_t2v", "select=regex select.patterns=[temporal]", "matches no parameter"),
        ("wan_t2v", "select=lora select.patterns=[norm_q]", "matches no linear layer"),
        ("wan_t2v", "select=lora select.modules=[proj_ot]", "Nearest: proj_out"),
        ("wan_t2v", "select=temporal select.exclude=[ffn]", "nothing that is selected"),
        ("wan_t2v", "select=temporal select.group=temporal_all", "Did you mean temporal"),
        ("wan_t2v", "select=regex select.patterns=[attn,{pattern:attn1,lr:1}]", "Put it first"),
        ("svd_i2v", "select=regex select.patterns=[attn2.to_q]", "cannot affect the output"),
    ],
)
def test_a_selection_that_selects_nothing_is_refused(jobs, miniature, overrides, message):
    with pytest.raises(vidtune.UserError, match=message):
        selected(jobs.config(miniature, *overrides.split()))


def test_lora_stays_off_layers_without_a_gradient(jobs):
    selection, _ = selected(jobs.config("easyanimate_inpaint_12b", "select=lora", "select.patterns=[to_add_out]"))
    assert selection.lora.targets == ["transformer_blocks.0.attn1.to_add_out"]


@pytest.mark.slow
def test_lora_combines_with_fully_trained_modules(jobs):
    job, model, before = jobs.live("wan_t2v", "select=lora", "select.patterns=[ffn]", "select.modules=[proj_out]")
    changed = moved(model, before)
    assert {name for name in changed if "lora_" not in name} == {"proj_out.weight", "proj_out.bias"}
    assert len(changed) == 2 + 2 * 2 * 2
    assert job.run.result["trainable_parameters"] == sum(before[name].numel() for name in changed)
    assert (job.run.export_dir / "model_index.json").is_file()


@pytest.mark.slow
def test_lora_dropout_takes_effect(jobs):
    plain, dropped = (jobs.train("wan_t2v", "select=lora", f"select.dropout={share}") for share in (0, 0.5))
    assert largest_difference(trained_weights(plain), trained_weights(dropped)) > 1e-4


@pytest.mark.parametrize(("kind", "format"), [("dora", "diffusers"), ("rslora", "diffusers"), ("rslora", "comfyui")])
@pytest.mark.slow
def test_training_can_start_from_an_existing_lora(jobs, kind, format):
    settings = ("select=lora", "select.rank=4", "select.alpha=12", f"select.{kind}=true", "optim.lr=3e-2")
    first = jobs.train("wan_t2v", *settings)
    file = next(jobs.export(first, format).glob("*.safetensors"))
    second = jobs.train("wan_t2v", "select=lora", f"select.init={file}", "optim.lr=1e-12")
    merged = [
        load_file(jobs.export(run, "merged") / "transformer" / "diffusion_pytorch_model.safetensors")
        for run in (first, second)
    ]
    assert largest_difference(*merged) < 1e-6
    assert second.metrics[0]["loss"] != first.metrics[0]["loss"]


@pytest.mark.slow
def test_an_existing_lora_that_does_not_fit_is_refused(jobs, tmp_path):
    other = jobs.train("cogvideox_t2v", "select=lora").export_dir
    with pytest.raises(vidtune.UserError, match="does not fit this model"):
        jobs.train("wan_t2v", "select=lora", f"select.init={other}")
    with pytest.raises(vidtune.UserError, match=r"select\.rank comes from the LoRA"):
        jobs.config("wan_t2v", "select=lora", f"select.init={other}", "select.rank=4")
    save_file({"weight": torch.ones(1)}, tmp_path / "plain.safetensors")
    with pytest.raises(vidtune.UserError, match="not a LoRA tensor"):
        jobs.train("wan_t2v", "select=lora", f"select.init={tmp_path / 'plain.safetensors'}")


HALVES = ["bias$", "norm.*weight$"]


@pytest.mark.parametrize(
    ("pattern", "miniature"), product(HALVES, FAMILIES, usual=list(zip(HALVES * 2, FAMILIES, strict=True)))
)
@pytest.mark.slow
def test_half_of_a_layer_can_train_on_a_half_precision_base(jobs, miniature, pattern):
    settings = ("select=regex", f"select.patterns=['{pattern}']", "precision=bf16", "run.export=false")
    job, model, before = jobs.live(miniature, *settings, "train.steps=1")
    assert moved(model, before) == set(job.selection.parameters)
