"""Captions from a server and from local models, and the command from footage to a trained LoRA."""

import json
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from caption_server import completion, describe, pictures_in, serving
from footage import Workspace, shot, shots, with_bars
from vidtune.errors import UserError
from vidtune.preparation.endpoint_captioner import KEY_VARIABLE


@pytest.fixture
def work(tmp_path):
    work = Workspace(tmp_path)
    work.add("reel.mp4", shots(8, 8, 8, seed=60), fps=8)
    return work


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    with serving() as server:
        yield server


def test_the_captioner_sees_only_the_range_and_the_crop_that_train(work, server):
    frames = shots(8, 16, 8, seed=61, speed=3)
    work.add("reel.mp4", with_bars(frames, rows=16), fps=8)
    work.write_rows([work.prepare()[1] | {"start": 2}])
    [row] = work.prepare("--captioner", server.url, "--caption-frames", "4", "--caption-prompt", "Name the shapes.")
    [body] = server.bodies
    differences = [np.abs(frames.astype(int) - picture).mean(axis=(1, 2, 3)) for picture in pictures_in(body)]
    assert np.argmin(differences, axis=1).tolist() == [17, 19, 21, 23]
    assert body["messages"][0]["content"][-1]["text"].strip() == "Name the shapes."
    assert row["caption"].startswith("seer saw") and row["captioner"] == "seer"


def test_a_user_s_caption_is_never_replaced(work, server, capsys):
    work.add("told.mp4", shot(62, 8), fps=8).with_suffix(".txt").write_text("from a file")
    rows = work.prepare("--captioner", server.url)
    assert len(server.bodies) == 3 and "captioner" not in rows[3]
    work.write_rows([rows[0] | {"caption": "mine"}, rows[1] | {"caption": ""}, *rows[2:]])
    other = ("--captioner", server.url, "--captioner-model", "sage")
    assert [row.get("captioner") for row in work.prepare(*other)] == [None, "sage", "seer", None]
    assert "add --recaption" in capsys.readouterr().out
    rows = work.prepare(*other, "--recaption")
    assert [row["caption"][:8] for row in rows] == ["mine", "sage saw", "sage saw", "from a f"]
    assert len(server.bodies) == 5


def test_an_edit_that_is_made_during_captioning_is_kept(work, server):
    rows = work.prepare()
    lock = threading.Lock()

    def edit_and_answer(body):
        with lock:
            work.write_rows([rows[0] | {"caption": "mine"}, rows[2]])
        return describe(body)

    server.answer = edit_and_answer
    assert [row["caption"][:4] for row in work.prepare("--captioner", server.url)] == ["mine", "seer"]


def test_the_key_goes_to_the_server_and_nowhere_else(work, server, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-server")
    server.answer = lambda _: (401, {"error": f"{server.keys[-1]} is wrong"})
    with pytest.raises(UserError, match=f"Set {KEY_VARIABLE}"):
        work.prepare("--captioner", server.url)
    assert set(server.keys) == {None}
    monkeypatch.setenv(KEY_VARIABLE, "sesame")
    with pytest.raises(UserError, match="Bearer KEY is wrong"):
        work.prepare("--captioner", server.url)
    server.answer = describe
    work.prepare("--captioner", server.url)
    assert server.keys[-1] == "Bearer sesame" and "sesame" not in capsys.readouterr().out
    assert not any(b"sesame" in path.read_bytes() for path in work.out.rglob("*") if path.is_file())


def test_a_key_in_the_address_is_not_printed_when_the_server_quotes_it(work, server):
    with pytest.raises(UserError, match=r"no route /v1/models\?key=KEY"):
        work.prepare("--captioner", f"{server.url}?key=sesame")


def test_a_wrong_address_or_a_choice_of_models_is_explained_before_any_decoding(work, server):
    with pytest.raises(UserError, match=r"(?s)status 404.*ends in /v1"):
        work.prepare("--captioner", server.url.removesuffix("/v1"))
    server.models = ["seer", "sage"]
    with pytest.raises(UserError, match=r"seer, sage\. Choose one with --captioner-model"):
        work.prepare("--captioner", server.url)
    assert not work.out.exists()


def test_a_busy_server_is_asked_again_and_a_refused_clip_does_not_stop_the_others(work, server, capsys):
    answers = iter(
        [(503, {}), (400, {"error": "not allowed"}), completion("<think>Hm.</think> A kite\nrises. It th", "length")]
    )
    server.answer = lambda _: next(answers, completion(None))
    assert sorted(row["caption"] for row in work.prepare("--captioner", server.url)) == ["", "", "A kite rises."]
    printed = capsys.readouterr().out
    assert "not allowed" in printed and "answer is empty" in printed


def test_the_limit_of_tokens_takes_the_name_that_the_server_asks_for(work, server):
    refusal = (400, {"error": "Use 'max_completion_tokens' instead."})
    server.answer = lambda body: describe(body) if "max_completion_tokens" in body else refusal
    assert all(row["caption"] for row in work.prepare("--captioner", server.url))


def test_a_server_that_refuses_every_clip_stops_the_job(work, server):
    work.add("more.mp4", shots(8, 8, 8, seed=63), fps=8)
    server.answer = lambda _: (400, {"error": "no images"})
    with pytest.raises(UserError, match="failed on 5 clips in a row"):
        work.prepare("--captioner", server.url)
    assert len(work.rows()) == 6


@pytest.mark.slow
def test_a_killed_command_resumes_without_repeating_a_caption_and_never_imports_torch(work, server):
    first, killed = threading.Lock(), threading.Event()

    def answer_only_one(body):
        if not first.acquire(blocking=False):
            killed.wait(120)
        return describe(body)

    server.answer = answer_only_one
    arguments = ["-m", "vidtune", "prepare", work.raw, "--out", work.out, "--captioner", server.url, "--json"]
    journal = work.out / ".prepare" / "captions.jsonl"
    with subprocess.Popen([sys.executable, *arguments]) as job:
        while job.poll() is None and not (len(server.bodies) == 3 and journal.exists() and journal.read_text()):
            time.sleep(0.02)
        job.kill()
    killed.set()
    journal.write_text(journal.read_text() + '\n["cut sh')

    done = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True)
    summary = json.loads(done.stdout)
    assert (summary["analyzed"], summary["clips"], summary["uncaptioned"], len(server.bodies)) == (0, 3, 0, 5)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and "torch" not in imported


@pytest.mark.slow
def test_prepared_clips_train_on_their_own_frames(work, server, jobs):
    frames = shots(12, 1, 20, seed=64, size=(64, 64))
    work.add("reel.mp4", with_bars(frames, columns=24), fps=8)
    work.prepare("--captioner", server.url)
    overrides = ("select=lora", "data=manifest", f"data.path={work.out}", "data.holdout=0")
    job, _, _ = jobs.live("wan_t2v", *overrides)
    assert list(job.run.dir.glob("export/*.safetensors"))
    [dataset] = job.dataset.sources.all
    # The shot of one frame is too short for any bucket.
    for item, own in zip(dataset.usable_items(), (frames[:12], frames[13:]), strict=True):
        pixels = item.read(item.times(0, item.frames), (64, 64))
        assert pixels.shape == own.shape and np.abs(pixels - own.astype(int)).mean(axis=(1, 2, 3)).max() < 12
        assert item.entry.captions[0].startswith("seer saw")


def save_tiny_qwen3_vl(folder):
    """A random model of the default captioner's class, with the files that its repository has."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    marks = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    vocabulary = {token: number for number, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.save_pretrained(folder)
    template = (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
        "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    )
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    sizes = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, "processor_class": "Qwen3VLProcessor"}
    sizes["size"] = {"shortest_edge": 32 * 32, "longest_edge": 2**24}
    (folder / "preprocessor_config.json").write_text(
        json.dumps(sizes | {"image_processor_type": "Qwen2VLImageProcessorFast"})
    )
    (folder / "video_preprocessor_config.json").write_text(
        json.dumps(sizes | {"video_processor_type": "Qwen3VLVideoProcessor"})
    )
    widths = {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.5}
    text = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"head_dim": 16, "rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
    vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(marks[2:]), strict=True))
    transformers.set_seed(0)
    config = transformers.Qwen3VLConfig(text_config=widths | text, vision_config=widths | vision, **ids)
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained(folder)


@pytest.mark.slow
def test_a_model_of_the_default_s_class_captions_from_the_pixels(work, tmp_path):
    save_tiny_qwen3_vl(tmp_path / "qwen")
    rows = work.prepare("--captioner", str(tmp_path / "qwen"), "--caption-frames", "2")
    # The three messages have the same text, so only their pictures can make the captions differ.
    assert len({row["caption"] for row in rows}) == 3
    assert all(row["captioner"] == str(tmp_path / "qwen") and "Write a caption" not in row["caption"] for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [None, {"model_type": "gpt2"}, {"model_type": "mine", "auto_map": {"AutoConfig": "m.C"}}]
)
def test_a_folder_that_holds_no_captioner_is_refused_and_its_code_is_not_run(work, tmp_path, config):
    (tmp_path / "m.py").write_text("raise SystemExit('The code ran.')")
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="cannot be loaded"):
        work.prepare("--captioner", str(tmp_path))
    assert not work.out.exists()


@pytest.mark.exhaustive
def test_a_small_model_from_the_hub_names_the_color_of_each_shot(work):
    """This downloads 1 GB."""
    model = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    colors = np.array([(220, 20, 20), (20, 20, 220)], np.uint8).repeat(8, axis=0)
    work.add("reel.mp4", np.broadcast_to(colors[:, None, None], (16, 72, 128, 3)), fps=8)
    command = [sys.executable, "-m", "vidtune", "prepare", work.raw, "--out", work.out, "--captioner", model]
    command += ["--caption-frames", "1", "--caption-prompt", "What color is this? Answer in one word."]
    subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True)
    red, blue = work.rows()
    assert "red" in red["caption"].lower() and "blue" in blue["caption"].lower() and red["captioner"] == model
