"""A method from outside the package: examples/method, killed and then resumed on other layouts."""

import ast
import shutil

import pytest
import torch

import ranks
import vidtune
from harness import FAULTS, ROOT, Jobs, forked_command, largest_difference, steps_of, trained_weights
from vidtune.jobs import train
from vidtune.runs.claim import start_run

EXAMPLE = ROOT / "examples" / "method"
FOLDERS = ("--config-dir", EXAMPLE, "--config-dir", FAULTS)
SETTINGS = (
    "experiment=my_method",
    "callbacks=[my_method.SmoothedLoss,own_code.Kill]",
    *("train.steps=4", "train.batch_size=3", "checkpoint.every_steps=2", "ema.decay=0.5", "optim.eps=1e-4"),
    *("validation.samples=1", "validation.inference_steps=1", "validation.sample_every_steps=null"),
)
# DeepSpeed keeps small tensors gathered, and a miniature has no others.
RELEASING = tuple(
    f"strategy.deepspeed.zero_optimization.stage3_{key}=0"
    for key in ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")
)
LAYOUTS = [
    ("strategy=ddp",),
    ("strategy=zero2",),
    ("strategy=zero3", *RELEASING),
    ("strategy=fsdp_offload",),
    ("strategy=ddp", "strategy.context_parallel=2"),
    ("strategy=fsdp", "strategy.context_parallel=2", "memory.checkpointing=all"),
]


@pytest.fixture(autouse=True)
def _own_modules(monkeypatch):
    monkeypatch.syspath_prepend(FAULTS)
    monkeypatch.syspath_prepend(EXAMPLE)


def config_of(jobs: Jobs, *settings):
    return vidtune.compose(*jobs.overrides("wan_t2v", *SETTINGS, *settings), config_dirs=[EXAMPLE])


def assert_same_run(run, reference):
    for stem in ("weights", "ema"):
        assert largest_difference(trained_weights(run, stem), trained_weights(reference, stem)) < 1e-5, stem
    names = ("loss", "loss/denoising", "loss/alignment", "smoothed_loss", "grad_norm")
    found, expected = (torch.tensor(steps_of(one, *names)) for one in (run, reference))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
    last, first = run.metrics[-1], run.metrics[0]
    assert last["samples/motion_gained"] == last["samples/motion"] - first["samples/motion"] != 0


def test_the_example_uses_only_public_names():
    nodes = list(ast.walk(ast.parse((EXAMPLE / "my_method.py").read_text())))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "vidtune"}
    assert {name for name in imported if name.startswith("vidtune")} == {"vidtune"}
    assert "Loss" in used and used <= set(vidtune.__all__)


@pytest.mark.slow
def test_a_killed_run_resumes_on_two_sharded_ranks_to_the_same_weights(jobs, tmp_path):
    config = config_of(jobs, "select=lora", "run.export=false")
    with start_run(config) as reference:
        train.run(config)

    overrides = jobs.overrides("wan_t2v", *SETTINGS, "select=lora", "run.dir=run")
    killed = forked_command(*FOLDERS, *overrides, cwd=tmp_path, env={"KILL_AT": "3"}, check=False)
    run = vidtune.Run(tmp_path / "run")
    assert killed.returncode != 0 and [folder.name for folder in run.checkpoints] == ["step-00000002"]
    halfway = trained_weights(run)

    forked_command("resume", "run", *FOLDERS, "strategy=fsdp", "strategy.processes=2", cwd=tmp_path)
    assert run.result["engine"] == "FSDP2, 2 shards"
    assert_same_run(run, reference)
    projector = "added_layers.loss.projector.0.weight"
    assert (trained_weights(run)[projector] - halfway[projector]).abs().max() > 1e-4
    assert (run.export_dir / "layers" / "loss.safetensors").is_file()


@pytest.mark.exhaustive
@pytest.mark.parametrize("select", ["lora", "full"])
def test_every_layout_resumes_a_loss_s_and_an_adapter_s_layers(jobs, monkeypatch, select):
    settings = (f"select={select}", "model.adapter=own_code.Bottlenecks", "run.export=false")
    settings += ("objective.distribution=own_code.Beta",)
    reference = jobs.witnessed(config_of(jobs, *settings))
    stopped = jobs.witnessed(config_of(jobs, *settings), stop=2)
    configs = [config_of(jobs, *settings, *layout) for layout in LAYOUTS]
    for config in configs:
        shutil.copytree(stopped.dir, config.run.dir)
    # The last job starts anew, so that its ranks make the layers' initial weights themselves.
    configs.append(config_of(jobs, *settings, "strategy=fsdp"))
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLE), prepend=":")
    for run in ranks.train_all(configs, jobs.folder, 2):
        assert_same_run(run, reference)


@pytest.mark.exhaustive
def test_sampling_and_exporting_need_none_of_the_method_s_code(jobs, tmp_path):
    forked_command(*FOLDERS, *jobs.overrides("wan_t2v", *SETTINGS, "select=lora", "run.dir=run"), cwd=tmp_path)
    forked_command("export", "run", "--format", "merged", cwd=tmp_path)
    assert (tmp_path / "run" / "export-merged" / "layers" / "loss.safetensors").is_file()
    forked_command("sample", "run", "--out", "videos", cwd=tmp_path)
    assert list((tmp_path / "videos").rglob("*.mp4"))


@pytest.mark.exhaustive
def test_sampling_uses_an_adapter_s_layers_as_validation_does(jobs, tmp_path):
    settings = (
        "model.adapter=own_code.Bottlenecks",
        "select=lora",
        "optim.groups.added_layers.lr=0.3",
        "optim.lr=1e-9",
    )
    run = jobs.train("wan_t2v", *settings, "validation.prompts=[a kite]", "validation.inference_steps=1")
    forked_command("sample", run.dir, *FOLDERS, "--out", "videos", cwd=tmp_path)
    base, trained = (path.read_bytes() for path in sorted(run.samples_dir.glob("step-*/00.mp4")))
    assert next((tmp_path / "videos").rglob("00.mp4")).read_bytes() == trained != base
