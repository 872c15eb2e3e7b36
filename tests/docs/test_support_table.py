"""Every family × selection × precision trains or is refused with a reason. The table in the docs is this test's output:
run this file in one process with VIDTUNE_WRITE_DOCS=1 to write it again."""

import os
import re

import pytest
import torch

import vidtune
from harness import ROOT, moved, product
from miniatures import V3
from vidtune.config.search import group_options

PAGE = ROOT / "docs" / "selection-and-precision.md"
FAMILIES = {
    "Wan": "wan_t2v",
    "CogVideoX": "cogvideox_t2v",
    "EasyAnimate": "easyanimate_t2v",
    "EasyAnimate V3": V3,
    "SVD": "svd_i2v",
    "LTX-Video": "ltx_t2v",
    "HunyuanVideo": "hunyuan_t2v",
}
SELECTIONS = {
    "full": ["select=full"],
    "temporal": ["select=temporal"],
    "regex": ["select=regex", r"select.patterns=['attn1?\.to_v','\.net\.2']"],
    "lora": ["select=lora", "select.rank=4"],
    "lora with DoRA": ["select=lora", "select.rank=4", "select.dora=true"],
}
PRECISIONS = ["auto", "fp32", "bf16", "fp16", "bf16_pure", "fp8", "nf4"]
QUANTIZED = {"fp8": "Float8Tensor", "nf4": "Params4bit"}
# Between them these train at every precision, on a frozen base and without one.
USUAL_ROWS = [("Wan", "lora"), ("CogVideoX", "temporal")]


def outcome(jobs, miniature, selection, precision):
    # A LoRA's first half moves only once its second has, and loss scaling may skip steps while it finds its scale.
    steps = 6 if precision == "fp16" else 2 if "lora" in selection else 1
    if (miniature, selection) == (V3, "full"):
        steps += 3  # The layers that read CLIP's embedding get a gradient in only half of the steps.
    settings = (f"precision={precision}", f"train.steps={steps}", "train.batch_size=1")
    overrides = (*SELECTIONS[selection], *settings, "optim.lr=1e-2", "run.export=false")
    try:
        jobs.config(miniature, *overrides)
    except vidtune.UserError as refusal:
        return str(refusal).partition(". ")[0]

    job, model, before = jobs.live(miniature, *overrides)
    trainable = {name: value for name, value in model.named_parameters() if value.requires_grad}
    assert moved(model, before) == trainable.keys(), "frozen weights stay bit-identical, and selected ones move"
    assert sum(value.numel() for value in trainable.values()) == job.run.result["trainable_parameters"]
    dtypes = {value.dtype for value in trainable.values()}
    assert torch.bfloat16 in dtypes if precision == "bf16_pure" else dtypes == {torch.float32}
    kinds = {type(value).__name__ for value in model.parameters()}
    assert kinds - {"Parameter"} == ({QUANTIZED[precision]} if precision in QUANTIZED else set())
    return job.run.metrics[0]["loss"]


def row(jobs, family, selection):
    outcomes = {precision: outcome(jobs, FAMILIES[family], selection, precision) for precision in PRECISIONS}
    for precision, loss in outcomes.items():
        # Before any update, a precision may only round the loss.
        assert isinstance(loss, str) or loss == pytest.approx(outcomes["fp32"], rel=0.03), precision
    cells = [f"refused: {value}" if isinstance(value, str) else "yes" for value in outcomes.values()]
    return f"| {family} | {selection} | {' | '.join(cells)} |"


def test_the_table_covers_every_option():
    options = group_options()
    assert set(PRECISIONS) == set(options["precision"]) and set(SELECTIONS) >= set(options["select"])


@pytest.mark.slow
@pytest.mark.parametrize(("family", "selection"), product(FAMILIES, SELECTIONS, usual=USUAL_ROWS))
def test_the_docs_say_what_trains(jobs, family, selection):
    found, page = row(jobs, family, selection), PAGE.read_text()
    pattern = rf"^\| {family} \| {selection} \|.*$"
    if os.environ.get("VIDTUNE_WRITE_DOCS"):
        page = re.sub(pattern, lambda _: found, page, flags=re.MULTILINE)
        PAGE.write_text(page)
    assert re.findall(pattern, page, re.MULTILINE) == [found]
