"""`model.components`, and a `model.path` that is not a diffusers folder."""

import io
import json
import shutil
import struct

import diffusers
import owned_weights as owned
import pytest
import sentencepiece
import torch

import original_names as names
import vidtune
from vidtune.jobs import check, data, export, plan
from vidtune.loading import pretrained
from vidtune.loading.parts import bundled
from vidtune.loading.random_weights import DescribedParts
from vidtune.loading.tokenizer_files import has_users_tokenizer
from vidtune.models import sources
from vidtune.models.factory import open_adapter
from vidtune.utils.tensor_files import StoredTensors


@pytest.fixture(scope="module")
def wan(folder_of):
    return owned.states_of(folder_of("wan_t2v"))


@pytest.fixture
def downloads(monkeypatch):
    """The patterns that are asked of the hub, which is offline."""
    asked, download = [], pretrained.huggingface_hub.snapshot_download

    def record(repo, **options):
        asked.extend(options["allow_patterns"])
        return download(repo, **options)

    monkeypatch.setattr(pretrained.huggingface_hub, "snapshot_download", record)
    return asked


def sparse_file(tensors, path):
    """A safetensors file of zeros in bf16, with the shapes of these meta tensors. It takes no disk space."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [end, end + 2 * tensor.numel()]}
        end += 2 * tensor.numel()
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    return path


def full_size(preset, name):
    return DescribedParts(preset, bundled("architecture", preset)).empty(name).state_dict()


def parts_of(*overrides):
    return open_adapter(vidtune.compose(*overrides).model).parts


def weights_of(parts, name):
    return dict(parts.weights(name, parts.empty(name)))


@pytest.mark.slow
def test_a_comfyui_users_full_size_files_need_no_hub(tmp_path, downloads):
    files = {
        "transformer": sparse_file(names.wan_denoiser(full_size("wan1_3b", "transformer")), tmp_path / "a"),
        "vae": sparse_file(names.wan_vae(full_size("wan1_3b", "vae")), tmp_path / "b"),
        "text_encoder": sparse_file(names.comfy_umt5(full_size("wan1_3b", "text_encoder")), tmp_path / "c"),
    }
    parts = parts_of("model=wan1_3b", *owned.components(files))
    parts.require_weights()
    assert not downloads and not parts.is_random and not parts.is_stock
    assert parts.config("vae").latents_mean[0] == pytest.approx(-0.7571)

    with pytest.raises(vidtune.UserError, match=r"Your files lack vae, which(.|\n)*could not be fetched"):
        parts_of("model=wan1_3b", *owned.components(files | {"vae": "null"}))


@pytest.mark.slow
def test_a_file_of_another_variant_is_refused_before_any_download(tmp_path, downloads):
    file = sparse_file(names.wan_denoiser(full_size("wan22_5b", "transformer")), tmp_path / "wan1.3b.safetensors")
    for override in (f"model.components.transformer={file}", f"model.path={file}"):
        with pytest.raises(vidtune.UserError, match=r"is not the transformer of(.|\n)*model=wan22_5b"):
            parts_of("model=wan1_3b", override)
    with pytest.raises(vidtune.UserError, match="is not the transformer of"):
        plan.run(vidtune.compose("model=wan1_3b", f"model.components.transformer={file}", "hardware.gpu=rtx4090"))
    assert not downloads


def test_a_replaced_part_is_never_downloaded(jobs, folder_of, wan, tmp_path, monkeypatch, downloads):
    repo, commit = tmp_path / "hub" / "models--owner--wan", "ab" * 20
    owned.without_weights(folder_of("wan_t2v"), repo / "snapshots" / commit, "vae")
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    monkeypatch.setattr(pretrained.huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    vae = owned.pickle(names.wan_vae(wan["vae"]), tmp_path / "vae.pth")

    parts = jobs.adapter("wan_t2v", "model.path=owner/wan", f"model.components.vae={vae}").parts
    parts.require_weights()
    torch.testing.assert_close(parts.load("vae").state_dict(), wan["vae"], rtol=0, atol=0)
    assert parts.commit == commit and not [pattern for pattern in downloads if "vae" in pattern]


def test_the_tokenizer_inside_a_comfyui_text_encoder_is_used(wan, tmp_path):
    model, text = io.BytesIO(), "a red kite rises over the sea"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text, "the sea rises"] * 20),
        model_writer=model,
        vocab_size=18,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        minloglevel=2,
    )
    tensors = names.comfy_umt5(wan["text_encoder"]) | {"spiece_model": torch.tensor(list(model.getvalue())).byte()}
    file = owned.save(tensors, tmp_path / "umt5.safetensors")

    parts = parts_of("model=wan1_3b", "model.weights=miniature", f"model.components.text_encoder={file}")
    expected = [*sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(text), 1]
    assert parts.load("tokenizer")(text).input_ids == expected
    assert has_users_tokenizer(parts) and not has_users_tokenizer(parts_of("model=wan1_3b", "model.weights=miniature"))
    parts.place("tokenizer", tmp_path / "placed")
    assert parts.part_class("tokenizer").from_pretrained(tmp_path / "placed")(text).input_ids == expected


@pytest.mark.slow
def test_the_cache_key_follows_a_files_content_and_not_its_path(jobs, wan, tmp_path):
    def identities(state, file):
        parts = jobs.adapter("wan_t2v", f"model.components.vae={owned.save(state, tmp_path / file)}").parts
        return [parts.identity(name, lambda path: hash(path.read_bytes())) for name in ("vae", "text_encoder")]

    changed = wan["vae"] | {"quant_conv.bias": wan["vae"]["quant_conv.bias"] + 1}
    first, moved, other = identities(wan["vae"], "a"), identities(wan["vae"], "b"), identities(changed, "a")
    assert first == moved and first[0] != other[0] and first[1] == other[1]


@pytest.mark.parametrize(
    ("change", "name", "message"),
    [
        (lambda state: state.pop("head.head.bias"), "transformer", r"1 missing \(such as proj_out.bias"),
        (lambda state: state.update(stray=torch.ones(1)), "transformer", r"1 unexpected \(such as stray"),
        (lambda state: None, "vae", r"is not the vae of .* none of its tensors.\nIt holds the transformer\. Give"),
        (lambda state: None, "unet", "model.components=unet is not known"),
        (lambda state: None, "scheduler", "model.components=scheduler is not known"),
        (lambda state: None, "tokenizer", "is not a tokenizer"),
        (lambda state: state.update(names.prefixed("critic.", state)), "transformer", "several models(.|\n)*--prefix"),
    ],
)
def test_a_file_that_is_not_the_component_is_refused(jobs, wan, tmp_path, change, name, message):
    state = names.wan_denoiser(wan["transformer"])
    change(state)
    with pytest.raises(vidtune.UserError, match=message):
        jobs.adapter("wan_t2v", f"model.components.{name}={owned.save(state, tmp_path / 'file')}")


def test_a_foreign_checkpoint_with_one_familiar_name_is_not_filled_from_the_base(jobs, wan):
    foreign = {f"unet.layers.{number}.weight": torch.ones(1) for number in range(9)}
    file = names.in_memory(foreign | {"head.proj_out.bias": wan["transformer"]["proj_out.bias"]}, partial=True)
    with pytest.raises(vidtune.UserError, match="is not the transformer of"):
        open_adapter(jobs.config("wan_t2v").model, {"transformer": file})


def test_what_is_left_out_of_a_file_is_named(jobs, wan, tmp_path):
    averaged = {name: tensor + 1 for name, tensor in wan["transformer"].items()}
    tensors = names.prefixed("ema.", averaged) | names.prefixed("pipe.dit.", wan["transformer"])
    file = owned.save(tensors | {"pipe.vae.scale": torch.ones(1)}, tmp_path / "wan_low_noise.safetensors")
    parts = jobs.adapter("wan_t2v", f"model.components.transformer={file}").parts
    torch.testing.assert_close(weights_of(parts, "transformer"), wan["transformer"], rtol=0, atol=0)
    notes = "\n".join(parts.notes)
    assert f"{len(averaged) + 1} tensors in {file.name} are not needed" in notes
    assert "--prefix takes out 'ema.'" in notes and "that is the low_noise expert" in notes


def test_a_folders_own_config_is_not_ignored_in_silence(jobs, folder_of, tmp_path):
    other = shutil.copytree(folder_of("wan_t2v"), tmp_path / "other")
    assert "differs" not in "".join(jobs.adapter("wan_t2v", f"model.components.vae={other}").parts.notes)
    config = other / "vae" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"latents_std": [9.0]}))
    assert "differs in latents_std from" in "".join(
        jobs.adapter("wan_t2v", f"model.components.vae={other}").parts.notes
    )


def test_a_lone_file_is_the_expert_that_trains(folder_of, tmp_path):
    state = owned.states_of(folder_of("wan_t2v_two_experts"))["transformer_2"]
    file = owned.save(names.wan_denoiser(state), tmp_path / "expert.safetensors")
    parts = parts_of("model=wan22_a14b", f"model.path={file}", "model.options.expert=low_noise")
    torch.testing.assert_close(weights_of(parts, "transformer_2"), state, rtol=0, atol=0)
    assert "transformer" in parts.incomplete


def test_a_folder_of_the_other_expert_is_not_mistaken_for_this_one(folder_of, tmp_path):
    release = owned.wan_release(folder_of("wan_t2v_two_experts"), tmp_path / "release")
    with pytest.raises(vidtune.UserError, match=r"holds the transformer_2.*model\.options\.expert"):
        parts_of("model=wan22_a14b", f"model.path={release / 'low_noise_model'}")
    file = next(release.glob("low_noise_model/*.safetensors"))
    parts = parts_of("model=wan22_a14b", "model.weights=miniature", f"model.components.transformer={file}")
    assert "that is the low_noise expert" in "".join(parts.notes)


def test_files_that_are_gone_are_named_with_their_keys(wan, tmp_path):
    denoiser = owned.save(wan["transformer"], tmp_path / "denoiser")
    vae = owned.save(wan["vae"], tmp_path / "vae")
    lora = owned.save({"proj_out.diff_b": wan["transformer"]["proj_out.bias"]}, tmp_path / "lora")
    overrides = [f"model.path={denoiser}", f"model.components.vae={vae}", f"model.loras=[{lora}]"]
    stored = vidtune.compose("model=wan1_3b", *overrides).model
    lora.unlink()
    with pytest.raises(vidtune.UserError, match=r"is gone\. Give model\.loras again"):
        open_adapter(stored)
    denoiser.unlink()
    vae.unlink()
    with pytest.raises(vidtune.UserError, match=r"Add model\.path=PATH model\.components\.vae=PATH"):
        open_adapter(stored)


@pytest.mark.slow
def test_data_counts_tokens_with_a_given_tokenizer(jobs, folder_of, tmp_path, capsys, downloads):
    tokenizer = f"model.components.tokenizer={folder_of('wan_t2v') / 'tokenizer'}"
    preset = f"model.path={bundled('architecture', 'wan1_3b')['repo']}"
    data.run(jobs.config("wan_t2v", "model=wan1_3b", preset, tokenizer, f"data.sheet={tmp_path / 'sheet.png'}"))
    assert "Caption lengths were not checked" not in capsys.readouterr().out and not downloads


@pytest.mark.exhaustive
def test_a_check_with_only_a_vae_downloads_no_text_encoder(tmp_path, downloads):
    vae = sparse_file(names.wan_vae(full_size("wan1_3b", "vae")), tmp_path / "vae")
    result = check.run(vidtune.compose("model=wan1_3b", f"model.components.vae={vae}"))
    assert "miniature" in result["weights"] and not downloads


@pytest.mark.exhaustive
def test_a_release_takes_what_it_lacks_from_the_hub_and_resumes(jobs, folder_of, tmp_path, monkeypatch, downloads):
    # The preset gets the miniature's size, and its repository is in the hub cache with only the text encoder's weights.
    folder, name, commit = folder_of("wan_t2v"), "owner/wan", "ab" * 20
    monkeypatch.setattr(sources, "bundled", lambda kind, _: bundled("miniature", "wan_t2v") | {"repo": name})
    repo = tmp_path / "hub" / "models--owner--wan"
    owned.without_weights(folder, repo / "snapshots" / commit, "vae", "transformer")
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    monkeypatch.setattr(pretrained.huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    release = owned.wan_release(folder, tmp_path / "release")
    encoder = next(release.glob("models_t5*")).rename(tmp_path / "umt5.pth")
    common = ["model=wan1_3b", "model.miniature=null", f"model.path={release}", f"run.dir={tmp_path / 'run'}"]

    run = jobs.train("wan_t2v", *common, "train.steps=1")
    exported = owned.states_of(run.export_dir)["text_encoder"]
    torch.testing.assert_close(exported, owned.states_of(folder)["text_encoder"], rtol=0, atol=0)
    (repo / "refs" / "main").write_text("cd" * 20)  # The repository moves on.
    assert len(jobs.train("wan_t2v", *common, "train.steps=2").metrics) == 2
    assert len(jobs.train("wan_t2v", *common, "train.steps=3", f"model.components.text_encoder={encoder}").metrics) == 3
    assert not [pattern for pattern in downloads if pattern.startswith(("vae", "transformer"))]


@pytest.mark.slow
def test_a_release_is_read_by_its_keys_and_never_guessed_at(folder_of, wan, tmp_path):
    release = owned.wan_release(folder_of("wan_t2v"), tmp_path / "release")
    (release / "Wan2.1_VAE.pth").rename(release / "renamed.pth")
    owned.save({"weight": torch.ones(1)}, release / "upscaler.safetensors")
    parts = parts_of("model=wan1_3b", f"model.path={release}")
    torch.testing.assert_close(weights_of(parts, "vae"), wan["vae"], rtol=0, atol=0)
    assert [note for note in parts.notes if "not used" in note] == [f"{release / 'upscaler.safetensors'} is not used."]

    shutil.copy(release / "renamed.pth", release / "second.pth")
    with pytest.raises(vidtune.UserError, match=r"the vae several times: renamed\.pth, second\.pth"):
        parts_of("model=wan1_3b", f"model.path={release}")
    assert parts_of("model=wan1_3b", f"model.path={release}", f"model.components.vae={release / 'second.pth'}")

    (release / "second.pth").unlink()
    owned.pickle(dict(list(names.wan_vae(wan["vae"]).items())[1:]), release / "renamed.pth")
    with pytest.raises(vidtune.UserError, match=r"renamed\.pth is not the vae of .*1 missing"):
        parts_of("model=wan1_3b", f"model.path={release}")
    with pytest.raises(vidtune.UserError, match="holds no transformer"):
        parts_of("model=wan1_3b", f"model.path={release / 'models_t5_umt5-xxl-enc-bf16.pth'}")


@pytest.mark.slow
def test_a_loras_instructions_load_the_base_that_it_was_trained_on(jobs, wan, tmp_path, monkeypatch):
    tuned = {name: tensor + 0.01 for name, tensor in wan["transformer"].items()}
    file = owned.save(names.wan_denoiser(tuned), tmp_path / "tuned.safetensors")
    run = jobs.train("wan_t2v", "select=lora", f"model.components.transformer={file}")
    card = (run.export_dir / "README.md").read_text()
    assert "--format base --out base" in card and file.name in card and str(file.parent) not in card

    monkeypatch.chdir(run.export_dir)
    export.run(run.config, str(run.dir), "base", "base")
    scope = {}
    exec(card.partition("```python")[2].partition("```")[0], scope)
    scope["pipe"].to(torch.float32).fuse_lora()
    scope["pipe"].unload_lora_weights()
    merged = diffusers.DiffusionPipeline.from_pretrained(jobs.export(run, "merged")).transformer.state_dict()
    torch.testing.assert_close(scope["pipe"].transformer.state_dict(), merged, rtol=0, atol=4e-3)
    base = StoredTensors.open((run.export_dir / "base" / "transformer").glob("*.safetensors"))
    torch.testing.assert_close(dict(base), tuned, rtol=0, atol=0)


@pytest.mark.slow
def test_a_run_follows_a_moved_file_and_refuses_another(jobs, wan, tmp_path):
    def train(state, file, steps):
        override = f"model.components.transformer={owned.save(state, tmp_path / file)}"
        return jobs.train("wan_t2v", override, f"run.dir={tmp_path / 'run'}", f"train.steps={steps}")

    train(wan["transformer"], "first", 1)
    assert len(train(wan["transformer"], "moved", 2).metrics) == 2
    with pytest.raises(vidtune.UserError, match=r"is not the model that(.|\n)*model\.components"):
        train({name: tensor + 0.01 for name, tensor in wan["transformer"].items()}, "moved", 3)
