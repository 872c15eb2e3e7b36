"""The strength, the average, the lower rank and bf16, each read back by stock diffusers and worked out separately."""

import re
import shutil

import diffusers
import pytest
import torch
import yaml
from safetensors import safe_open
from safetensors.torch import load_file

import vidtune
from harness import Jobs, exhaustive, product, write_clip
from vidtune.cli import convert_verb, run_verbs
from vidtune.denoiser.lora import Lora
from vidtune.denoiser.selection import Selection
from vidtune.export import formats
from vidtune.export.arithmetic import combine, reduce_rank
from vidtune.export.local_paths import public_name_of
from vidtune.jobs import convert, export
from vidtune.launch import exporting, launcher
from vidtune.utils.modules import relative_error
from vidtune.utils.tensor_files import save_tensors

pytestmark = pytest.mark.xdist_group("export_options")
LAYER = "blocks.0.attn1.to_q"
KINDS = {
    "lora": ("select=lora", "select.rank=4", "select.alpha=2"),
    "dora": ("select=lora", "select.rank=4", "select.alpha=2", "select.dora=true"),
    "full": ("select=temporal",),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, folder_of, clips):
    jobs, runs = Jobs(tmp_path_factory.mktemp("export_options"), folder_of, clips), {}
    usual = ("optim.lr=3e-2", "checkpoint.every_steps=1", "run.export=false", "data.trigger=ohwx", jobs.held_out())

    def run(kind):
        if kind not in runs:
            runs[kind] = jobs.train("wan_t2v", *KINDS[kind], *usual, "validation.levels=2")
        return runs[kind]

    return run


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """Runs `vidtune export` in this process, and returns its answer."""
    monkeypatch.setattr(exporting, "run_job", lambda _, config, dirs, **more: export.run(config, **more))
    return lambda *words, out="out": run_verbs.run("export", [*map(str, words), f"--out={tmp_path / out}"])


def load_as_the_card_says(folder, base, monkeypatch, half=False):
    code = re.search(r"```python\n(.*)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    code = code.replace(f"path/to/{base.name}", str(base))
    monkeypatch.chdir(folder)
    exec(code if half else code.replace("torch.bfloat16", "torch.float32"), names := {})
    return names["pipe"]


def weight_in(pipe):
    """The matrix that the layer applies, whatever is wrapped around it."""
    layer = pipe.transformer.get_submodule(LAYER)
    with torch.no_grad():
        identity = torch.eye(layer.in_features)
        return (layer(identity) - layer(0 * identity)).T


def weight_of(tensors, base, scale):
    if f"{LAYER}.weight" in tensors:
        return tensors[f"{LAYER}.weight"]
    weight = base + scale * tensors[f"{LAYER}.lora_B.weight"] @ tensors[f"{LAYER}.lora_A.weight"]
    magnitudes = tensors.get(f"{LAYER}.lora_magnitude_vector")
    return weight if magnitudes is None else weight * (magnitudes / weight.norm(dim=1))[:, None]


def truncated(matrix, rank):
    u, values, vh = torch.linalg.svd(matrix)
    return u[:, :rank] * values[:rank] @ vh[:rank]


def base_and_updates(run, folder):
    base = load_file(folder / "transformer" / "diffusion_pytorch_model.safetensors")[f"{LAYER}.weight"]
    return base, [weight_of(load_file(one / "weights.safetensors"), base, 0.5) - base for one in run.checkpoints]


@pytest.mark.parametrize("dora", [False, True])
def test_the_updates_are_averaged_and_not_the_factors(dora):
    torch.manual_seed(0)
    base = {f"{LAYER}.weight": torch.randn(6, 5)}
    shapes = {"lora_A.weight": (2, 5), "lora_B.weight": (6, 2)} | ({"lora_magnitude_vector": (6,)} if dora else {})
    lora = Lora([LAYER], rank=2, alpha=3, dora=dora, rslora=True)
    each = [Selection([], lora, initial={f"{LAYER}.{k}": torch.rand(v) + 1 for k, v in shapes.items()}) for _ in "ab"]

    def update(one):
        return weight_of(one.initial, base[f"{LAYER}.weight"], one.lora.scale(LAYER)) - base[f"{LAYER}.weight"]

    for strength in (-0.5, 0.3, 1):
        torch.testing.assert_close(update(combine(each[:1], base, strength)), strength * update(each[0]))
        torch.testing.assert_close(update(combine(each, base, strength)), strength * sum(map(update, each)) / 2)
    # The average of a LoRA with itself has twice the rank that it needs.
    smaller, kept = reduce_rank(combine(each[:1] * 2, base), base, 2)
    torch.testing.assert_close(update(smaller), update(each[0]))
    assert smaller.lora.rank == 2 and kept == pytest.approx(1) and reduce_rank(smaller, base, 1)[1] < 0.99999


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "dtype"),
    product(["diffusers", "comfyui", "merged", "denoiser"], ["fp32", "bf16"], usual=[("comfyui", "bf16")]),
)
def test_all_options_combine_in_every_format(trained, exported, folder_of, tmp_path, monkeypatch, format, dtype):
    run, folder, out = trained("lora"), folder_of("wan_t2v"), tmp_path / "out"
    exported(run.dir, "--average=2", "--strength=0.7", "--rank=2", f"--dtype={dtype}", f"--format={format}")
    base, updates = base_and_updates(run, folder)
    wanted = truncated(0.7 * sum(updates) / 2, 2)
    found = weight_in(load_as_the_card_says(out, folder, monkeypatch)) - base
    # bf16 keeps 8 bits of each stored value, and a merged file stores the whole weight.
    stored = wanted if format in ("diffusers", "comfyui") else base + wanted
    assert (found - wanted).norm() < (1e-5 if dtype == "fp32" else 2**-8) * stored.norm() < 0.2 * wanted.norm()
    assert relative_error(0.7 * sum(updates) / 2, wanted) > 0.1

    (file,) = [*out.glob("*.safetensors"), *out.glob("transformer/*.safetensors")]
    with safe_open(file, "pt") as opened:
        key = next(key for key in opened.offset_keys() if re.search(r"(to_|\.)q\.(lora_B\.)?weight", key))
        assert opened.get_slice(key).get_dtype() == {"fp32": "F32", "bf16": "BF16"}[dtype]
        recorded = {"trigger": "ohwx", "rank": "2", "step": "2", "averaged_steps": "1,2", "strength": "0.7"}
        assert opened.metadata().items() >= (recorded | {"base_model": folder.name}).items()
    card = (out / "README.md").read_text()
    assert yaml.safe_load(card.split("\n---\n")[0])["instance_prompt"] == "ohwx" and "Trigger: ` ohwx `" in card


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "format"),
    [("lora", "diffusers"), ("dora", "diffusers"), ("dora", "merged"), ("full", "diffusers"), ("full", "comfyui")],
)
def test_a_strength_and_an_average_are_exact(trained, exported, folder_of, tmp_path, monkeypatch, kind, format):
    run, folder = trained(kind), folder_of("wan_t2v")
    answer = exported(*reversed(run.checkpoints), "--strength=1.5", f"--format={format}")
    assert (answer["step"], answer["averaged_steps"]) == (2, [1, 2])
    base, updates = base_and_updates(run, folder)
    found = weight_in(load_as_the_card_says(tmp_path / "out", folder, monkeypatch)) - base
    assert relative_error(found, 1.5 * sum(updates) / 2) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", *exhaustive("dora")])
def test_the_cost_of_a_lower_rank_is_the_held_out_loss_of_the_file(trained, exported, jobs, tmp_path, kind):
    run = trained(kind)
    cost = exported(run.dir, "--rank=1")["held_out_loss"]
    logged = [line["val_loss"] for line in run.metrics if "val_loss" in line]
    assert [cost["base"], cost["before"]] == pytest.approx(logged, rel=1e-5)
    assert abs(cost["after"] - cost["before"]) > 1e-4
    assert f"from {cost['before']:.4f} to {cost['after']:.4f}" in (tmp_path / "out" / "README.md").read_text()
    settings = (jobs.held_out(), "validation.levels=2", "data.trigger=ohwx", "train.steps=1", "run.export=false")
    again = jobs.train("wan_t2v", f"model.loras=[{tmp_path / 'out'}]", *settings)
    assert again.metrics[0]["val_loss"] == pytest.approx(cost["after"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_cost_that_cannot_be_measured_is_explained(jobs, exported, tmp_path, capsys):
    data = shutil.copytree(jobs.clips, tmp_path / "clips")
    run = jobs.train("wan_t2v", *KINDS["lora"], f"data.path={data}", "data.holdout=0", "run.export=false")
    assert exported(run.dir, "--rank=1")["held_out_loss"] is None
    assert "held out no clips" in "".join(capsys.readouterr())
    other = write_clip(tmp_path / "other" / "clip.mp4", "another clip", seed=9).parent
    assert exported(run.dir, "--rank=1", f"data.holdout_path={other}", out="given")["held_out_loss"]["clips"] == 1
    shutil.rmtree(data)
    assert exported(run.dir, "--rank=1", out="gone")["held_out_loss"] is None
    assert "dataset cannot be read" in "".join(capsys.readouterr())
    assert "was not measured" in (tmp_path / "gone" / "README.md").read_text()


@pytest.mark.slow
def test_options_that_cannot_be_honored_are_refused(trained, exported, tmp_path):
    run = trained("lora")
    copy = shutil.copytree(run.dir, tmp_path / "copy")
    for words, message in [
        ([run.dir, "--strength=0"], "is the base model"),
        ([run.dir, "--strength=nan"], "must be from"),
        ([run.dir, "--rank=0"], "1 or more"),
        ([run.dir, "--rank=4"], "no effect on a LoRA of rank 4"),
        ([run.dir, "--average=3"], "checkpoint.keep_last"),
        ([run.dir, "--average=1"], "2 or more"),
        ([run.dir, "--average=2", "--best"], "newest checkpoints"),
        ([run.dir, "--format=base", "--dtype=bf16"], "--dtype has no effect"),
        ([run.dir, "validation.clips=1"], "no effect on `vidtune export`"),
        ([run.checkpoints[0], copy / "checkpoints" / "step-00000002"], "in one run's"),
        ([run.checkpoints[0], run.checkpoint_dir / "step-00000007"], "does not exist"),
    ]:
        with pytest.raises(vidtune.UserError, match=message):
            exported(*words)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_half_precision_does_not_hide_a_wrong_scale(trained, exported, monkeypatch):
    write = formats.write_lora
    monkeypatch.setattr(formats, "write_lora", lambda path, lora, *rest: write(path, Lora(lora.targets, 4, 2.1), *rest))
    with pytest.raises(vidtune.UserError, match="differs from the trained model"):
        exported(trained("lora").dir, "--dtype=bf16")
    with pytest.raises(vidtune.UserError, match="trained none"):
        exported(trained("full").dir, "--rank=1")


@pytest.mark.slow
@pytest.mark.parametrize("format", ["merged", *exhaustive("diffusers", "comfyui", "denoiser")])
def test_an_export_holds_no_local_path_and_its_lines_keep_the_vae_in_fp32(
    jobs, folder_of, tmp_path, monkeypatch, format
):
    # A pipeline that is loaded and saved again records where each of its models came from.
    base = tmp_path / "saved-again"
    diffusers.DiffusionPipeline.from_pretrained(folder_of("wan_t2v")).save_pretrained(base)
    private = str(folder_of("wan_t2v").parents[1])
    assert private in (base / "vae" / "config.json").read_text()
    run = jobs.train("wan_t2v", f"model.path={base}", "select=lora", "train.steps=1", "run.export=false")
    out = jobs.export(run, format)
    assert [path for path in out.rglob("*.*") if private.encode() in path.read_bytes()] == []

    pipe = load_as_the_card_says(out, base, monkeypatch, half=True)
    assert pipe.vae.dtype == torch.float32
    assert pipe.transformer.proj_out.weight.dtype == pipe.text_encoder.dtype == torch.bfloat16
    assert pipe("a kite", height=32, width=32, num_frames=5, num_inference_steps=1).frames.std() > 0


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "format"), [("lora", "diffusers"), ("dora", "diffusers"), ("full", "merged"), ("full", "denoiser")]
)
def test_the_cards_command_for_comfyui_writes_the_file_that_it_names(
    trained, jobs, folder_of, monkeypatch, kind, format
):
    out = jobs.export(trained(kind), format)
    words = re.search(r"`vidtune (convert .*?)`", (out / "README.md").read_text())[1].split()
    if kind == "lora":
        words[2:2] = ["--base", "BASE"]  # The preset describes the full-size model, and not this miniature.
    monkeypatch.chdir(out)
    monkeypatch.setattr(launcher, "run_job", lambda _, config_dirs, **job: convert.run(**job))
    convert_verb.run([{"EXPORT": ".", "BASE": str(folder_of("wan_t2v"))}.get(word, word) for word in words[1:]])
    assert any("blocks.0.self_attn.q." in key for key in load_file(words[-1]))


def test_a_file_with_metadata_has_the_same_bytes_each_time(tmp_path):
    metadata = dict.fromkeys("abcdefgh", 'é "\\\n\x01🪁')
    for name in "12":
        save_tensors({"x": torch.ones(3)}, tmp_path / name, metadata)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()
    with safe_open(tmp_path / "1", "pt") as file:
        assert file.metadata() == {"format": "pt", **metadata} and file.get_tensor("x").sum() == 3


def test_a_folder_in_the_hubs_cache_is_called_by_its_repository():
    assert public_name_of("/home/me/hub/models--Wan-AI--Wan2.1-T2V/snapshots/0fad78") == "Wan-AI/Wan2.1-T2V"
    assert [public_name_of(name) for name in ("/mnt/me/wan", "Wan-AI/Wan2.1")] == ["wan", "Wan-AI/Wan2.1"]
