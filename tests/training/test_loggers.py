"""The real clients, offline."""

import io
import json
import struct

import pytest
from PIL import Image

from harness import command
from vidtune.config.redaction import storable
from vidtune.config.values import to_yaml
from vidtune.jobs import train
from vidtune.runs.claim import start_run
from vidtune.runs.folder import Run
from vidtune.training.loggers import RunLogger

pytestmark = pytest.mark.slow

TOKEN = "0123456789abcdef" * 2 + "01234567"
PROMPT = "a *kite* <b>"
WATCHED = (f"validation.prompts=['{PROMPT}']", "validation.inference_steps=2", "data.holdout=0.5", "run.export=false")
_BLOCK, _HEADER = 2**15, 7


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "wandb-home"))
    monkeypatch.delenv("WANDB_IDENTITY_TOKEN_FILE", raising=False)
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_API_KEY": TOKEN}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HF_TOKEN", f"hf_{TOKEN}")
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def wandb_records(path):
    """What `wandb sync` would upload. The file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = path.read_bytes(), _HEADER, b""
    while at + _HEADER <= len(data):
        if -at % _BLOCK in range(1, _HEADER):
            at += -at % _BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + _HEADER :][:length], at + _HEADER + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def uploads(run_dir):
    """For each attempt, its description and its rows."""
    for path in sorted(run_dir.glob("wandb/offline-run-*/*.wandb")):
        found = list(wandb_records(path))
        rows = [one.history.item for one in found if one.HasField("history")]
        yield (
            next(one.run for one in found if one.HasField("run")),
            [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows],
        )


@pytest.mark.exhaustive
def test_wandb_gets_a_sweeps_job_and_the_same_run_after_a_resume(jobs, wandb):
    settings = [text for text in jobs.overrides("wan_t2v", *WATCHED, "logger=wandb") if not text.startswith("run.dir")]
    command("-m", *settings, "logger.tags=[kites]", "hydra.sweep.dir=sweeps/rates", cwd=jobs.folder)
    run = Run(next(jobs.folder.glob("sweeps/rates/*/result.json")).parent)
    config = run.config
    config.train.steps = 3
    with start_run(config):
        train.run(config)

    (first, early), (second, late) = uploads(run.dir)
    assert first.run_id == second.run_id and (first.project, first.tags) == ("vidtune", ["kites"])
    assert first.run_group == second.run_group == "sweeps/rates"
    assert {item.key: json.loads(item.value_json) for item in first.config.update}["optim"]["lr"] == 1e-3
    for name, steps in (("loss", [1, 2, 3]), ("val_loss", [0, 2, 3])):
        sent = {row["step"]: row[name] for row in early + late if name in row}
        assert sent == {line["step"]: line[name] for line in run.metrics if name in line} and list(sent) == steps
    assert [(row["step"], row["samples/00.caption"]) for row in early if "samples/00.caption" in row] == [
        (0, PROMPT),
        (2, PROMPT),
    ]
    kept = {path.read_bytes() for path in run.dir.glob("wandb/offline-run-*/files/media/videos/**/*.mp4")}
    assert kept == {path.read_bytes() for path in run.dir.glob("samples/step-*/*.mp4")}
    assert not [path for path in run.dir.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


def test_wandb_without_a_key_goes_offline_and_asks_nothing(jobs, wandb, monkeypatch, capsys):
    monkeypatch.delenv("WANDB_API_KEY")
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("NETRC", str(jobs.folder / "no-netrc"))
    tracking = RunLogger(jobs.config("wan_t2v", "logger=wandb"), jobs.folder, active=True)
    tracking.log({"step": 1, "loss": 0.5, "grad_norm": None})
    tracking.close(failed=False)
    [(_, [row])] = uploads(jobs.folder)
    assert (row["step"], row["loss"]) == (1, 0.5) and "wandb sync" in capsys.readouterr().out


def test_a_tracker_is_not_told_a_urls_secrets(jobs):
    config = jobs.config("wan_t2v", "data=webdataset", f"data.path='https://me:{TOKEN}@example.com/0.tar?sig={TOKEN}'")
    assert TOKEN in to_yaml(config) and TOKEN not in to_yaml(storable(config))


def test_tensorboard_gets_metrics_and_moving_samples(jobs):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = jobs.train("wan_t2v", *WATCHED, "logger=tensorboard")
    found = events.EventAccumulator(str(run.dir / "tensorboard")).Reload()
    for name in ("loss", "val_loss", "val_loss/0.5"):
        wanted = {line["step"]: line[name] for line in run.metrics if name in line}
        assert {event.step: event.value for event in found.Scalars(name)} == pytest.approx(wanted) and len(wanted) == 2
    images = found.Images("samples/00")
    gif = Image.open(io.BytesIO(images[-1].encoded_image_string))
    assert [image.step for image in images] == [0, 2] and (gif.n_frames, gif.size) == (9, (32, 32))


def test_a_broken_tracker_warns_once_and_stops_nothing(jobs, capsys):
    pytest.importorskip("tensorboard")
    (jobs.folder / "run").mkdir()
    (jobs.folder / "run" / "tensorboard").write_text("a file in the way")
    run = jobs.train("wan_t2v", "logger=tensorboard", f"run.dir={jobs.folder / 'run'}", "run.export=false")
    assert run.result["status"] == "completed" and capsys.readouterr().out.count("tensorboard failed") == 1
