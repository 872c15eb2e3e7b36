"""Files of prompts in other trainers' formats, and prompts with commas on the command line."""

import json

import pytest

import vidtune
from vidtune.config.prompt_files import read_prompt_file
from vidtune.config.stored import override_stored
from vidtune.config.values import read_yaml, to_yaml
from vidtune.utils.text import Decoder

RED, BLUE = "a square crosses a red field", "a square crosses a blue field, slowly"
SIZE = {"height": 32, "width": 64, "frames": 17}
FLAGS = f"""# samples for the red run
{RED} --w 64 --h 32 --f 17 --d 3 --s 4
{BLUE} --w 64 --h 32 --f 17 --l 2.5 --fs 7 --n blurry, dark --of 3
"""
ROWS = [{"caption": text, "image_path": None, "height": 32, "width": 64, "num_frames": 17} for text in (RED, BLUE)]
MUSUBI_TOML = f"""[prompt]
width = 64
height = 32
frame_count = 9
guidance_scale = 6.0
[[prompt.subset]]
prompt = "{RED}"
frame_count = 17
[[prompt.subset]]
prompt = "{BLUE}"
cfg_scale = 2
"""


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompt_file(folder / name, Decoder(None))


@pytest.mark.parametrize(
    ("name", "content", "settings", "unused"),
    [
        (
            "flags.txt",
            FLAGS,
            [SIZE | {"seed": 3, "inference_steps": 4}, SIZE | {"guidance": 2.5, "negative_prompt": "blurry, dark"}],
            ["--fs", "--of"],
        ),
        ("windows.txt", f"{RED}\t--seed=3\r\n{BLUE} \u2014w 64\r\n".encode("utf-16"), [{"seed": 3}, {"width": 64}], []),
        ("validation.json", json.dumps({"data": ROWS}, indent=1), [SIZE, SIZE], []),
        ("rows.jsonl", "\n".join(map(json.dumps, ROWS)), [SIZE, SIZE], []),
        ("a-list.jsonl", json.dumps([{"prompt": RED, "id": 1}, {"Prompt": BLUE}], indent=1), [{}, {}], ["id"]),
        ("json.txt", json.dumps(ROWS), [SIZE, SIZE], []),
        ("lines.json", json.dumps([f"{RED} --d {2**62 - 1}", BLUE]), [{"seed": 2**62 - 1}, {}], []),
        ("library.json", json.dumps({"red": RED, "blue": BLUE}), [{}, {}], []),
        ("prompts.csv", f'text\n{RED}\n"{BLUE}"\n', [{}, {}], []),
        ("excel.csv", f"Title;\n;Prompt;Seed;note\n0;{RED};3.0;x\n1;{BLUE};;\n", [{"seed": 3}, {}], ["note"]),
        ("copied.csv", f"```csv\ntext\n{RED}\n{BLUE}\n```\n".replace(" ", "\xa0"), [{}, {}], []),
        ("pandas.json", json.dumps([row | {"image_path": float("nan")} for row in ROWS]), [SIZE, SIZE], []),
        ("musubi.toml", MUSUBI_TOML, [SIZE, SIZE | {"frames": 9, "guidance": 2.0}], ["guidance_scale"]),
        ("sample.yaml", f"seed: 3\nprompts:\n- {RED}\n- {BLUE} --d 4\n", [{"seed": 3}, {"seed": 4}], []),
    ],
)
def test_each_format_gives_the_prompts_and_their_settings(tmp_path, name, content, settings, unused):
    assert read(tmp_path, name, content) == ([RED, BLUE], settings, unused)


def test_text_that_only_looks_like_syntax_stays_text(tmp_path):
    lines = [
        "[wide shot] a kite",
        "a kite --slowly rising -- then a well--known gull",
        "kite #2, ${rising} \u2014a gull",
    ]
    assert read(tmp_path, "plain.txt", "\n".join(lines)) == (lines, [{}] * 3, [])


def test_an_image_is_found_from_the_working_folder_or_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set").mkdir()
    images = [tmp_path / "set" / "my kite.png", tmp_path / "set" / "gull.png"]
    for image in images:
        image.touch()
    found = read(tmp_path / "set", "prompts.txt", 'a kite --i "set\\my kite.png"\na gull --i gull.png')
    assert found.settings == [{"image": str(image)} for image in images]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "a kite\na gull --w wide", "line 2: --w must be a whole number that is above 0: wide"),
        ("a.txt", "a kite --f 1.5", "--f must be a whole number"),
        ("a.txt", "a kite --l nan", "--l must be a number that is at least 1"),
        ("a.txt", "a kite --h 100000", "past the limit of 16,384"),
        ("a.txt", "a kite --d 1 --d 2", "has --d twice"),
        ("a.txt", "--w 64", "line 1, has no prompt"),
        ("a.txt", "# nothing", "is empty"),
        ("a.txt", "红色".encode("gbk"), "not UTF-8"),
        ("a.json", '{"data": [{"caption": "a kite"},', "cannot be parsed"),
        ("a.json", '[{"sentence": "a kite"}]', "prompt 1, has no prompt"),
        ("a.yaml", "job: extension\nconfig: {name: kites}", "holds no list of prompts"),
        ("a.toml", "[prompt\n", "cannot be parsed"),
        ("a.csv", "id,sentence\n1,a kite", "no column called prompt"),
        ("a.csv", "seed,text\n1,a kite, rising", "line 2, has more cells"),
        ("a.csv", 'text\n"a kite\na gull', "quote out of place"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_place(tmp_path, name, content, message):
    with pytest.raises(vidtune.UserError, match=message):
        read(tmp_path, name, content)


@pytest.mark.slow
def test_the_config_keeps_each_prompts_settings_without_the_file(tmp_path, capsys):
    (tmp_path / "flags.txt").write_text(FLAGS)
    config = vidtune.compose("validation.prompts=['a kite --w 1']", f"validation.prompts_file={tmp_path / 'flags.txt'}")
    assert "without --fs, --of" in capsys.readouterr().out
    (tmp_path / "flags.txt").unlink()
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    stored = read_yaml(tmp_path / "config.yaml")
    kept = override_stored(stored, ["validation.seed=9"]).validation
    assert kept.prompts == ["a kite --w 1", RED, BLUE]
    assert [table.get("width") for table in kept.prompt_settings] == [None, 64, 64]
    assert override_stored(stored, ["validation.prompts=[a,b,c]"]).validation.prompt_settings == []


@pytest.mark.parametrize(
    ("tables", "message"),
    [("[{seed:1}]", "a table for each of the 2 prompts"), ("[{sead:1},{}]", "seed"), ("[{},{frames:0}]", "prompt 2")],
)
@pytest.mark.slow
def test_settings_that_are_typed_in_are_checked(tables, message):
    with pytest.raises(vidtune.UserError, match=message):
        vidtune.compose("validation.prompts=[a,b]", f"validation.prompt_settings={tables}")


@pytest.mark.slow
def test_a_comma_that_splits_a_prompt_is_pointed_out(capsys):
    assert vidtune.compose("validation.prompts=[a square, sliding]").validation.prompts == ["a square", "sliding"]
    said = capsys.readouterr().out
    assert "gives 2 prompts" in said and "\"validation.prompts=['a square, sliding']\"" in said
    config = vidtune.compose("validation.prompts=['a square, sliding','a kite']")
    assert len(config.validation.prompts) == 2 and capsys.readouterr().out == ""
    for text in ("blurry, dark", "blurry, 1.10"):
        for use in (vidtune.compose, lambda override: override_stored(config, [override])):
            with pytest.raises(vidtune.UserError) as refusal:
                use(f"validation.negative_prompt={text}")
            assert f"\"validation.negative_prompt='{text}'\"" in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "text"), [("flags.txt", FLAGS), ("prompts.csv", f"{RED}\n{BLUE}\n")])
def test_the_command_of_a_run_from_an_earlier_release_keeps_its_prompts(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    earlier = vidtune.compose("data.conventions=false")
    earlier.validation.prompts = text.splitlines()
    (tmp_path / "config.yaml").write_text(to_yaml(earlier))
    command = (f"validation.prompts_file={tmp_path / name}", f"run.dir={tmp_path}")
    assert vidtune.compose(*command).validation == earlier.validation

    (tmp_path / name).write_text("prompt\na kite --d 3\n")  # Once it is edited, the file is read as any other is.
    assert vidtune.compose(*command).validation.prompt_settings[-1] == {"seed": 3}


@pytest.mark.parametrize(("name", "content"), [("sat.txt", f"{RED}@@a.PNG"), ("map.json", json.dumps({"a.PNG": RED}))])
def test_an_image_that_has_no_field_or_flag_is_still_the_first_frame(tmp_path, name, content):
    (tmp_path / "a.PNG").touch()
    assert read(tmp_path, name, content) == ([RED], [{"image": str(tmp_path / "a.PNG")}], [])
