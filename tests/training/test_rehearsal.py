"""The rehearsal meets a fault before any training, and changes no weight."""

import pytest

import vidtune
from harness import (
    hidden_files,
    largest_difference,
    saved_steps,
    trained_weights,
)
from miniatures import FAMILIES
from vidtune.launch import worker
from vidtune.training import rehearsal


@pytest.mark.slow
@pytest.mark.parametrize(
    ("miniature", "select"),
    [
        ("wan_t2v", "full"),
        *((family, "lora") for family in FAMILIES),
        *(pytest.param(family, "full", marks=pytest.mark.exhaustive) for family in FAMILIES[1:]),
    ],
)
def test_a_rehearsal_changes_nothing_and_exports_one_block(jobs, monkeypatch, miniature, select):
    write, exported = rehearsal.write_export, []

    def noting(*arguments, **keywords):
        exported.extend(write(*arguments, **keywords)[0].trained.initial)

    monkeypatch.setattr(rehearsal, "write_export", noting)
    run = jobs.train(miniature, f"select={select}", "train.steps=1", "run.rehearse=true")
    assert hidden_files(run) == [] and exported
    whole = trained_weights(run)
    # A UNet is not cut down.
    assert set(exported) == {name for name in whole if miniature == "svd_i2v" or "blocks.1." not in name}
    if miniature == "wan_t2v":
        assert (
            largest_difference(whole, trained_weights(jobs.train(miniature, f"select={select}", "train.steps=1"))) == 0
        )


@pytest.mark.slow
def test_the_rehearsal_catches_an_export_fault_before_caching_and_training(jobs, tmp_path):
    faulty = ("model.adapter=planted.BrokenLoader_wan", "select=lora", f"data.cache_dir={tmp_path / 'cold'}")
    with pytest.raises(ValueError, match="hotswap") as caught:
        jobs.train("wan_t2v", *faulty, "run.rehearse=true")
    run = vidtune.Run(jobs.folder / "run0")
    assert "while rehearsing the export, before any training" in worker.describe_error(caught.value)
    assert run.metrics == [] == hidden_files(run) == list(tmp_path.glob("cold/**/*.safetensors"))

    # Without a rehearsal it comes at the end, and costs no weights.
    with pytest.raises(ValueError, match="hotswap") as caught:
        jobs.train("wan_t2v", *faulty, f"run.dir={run.dir}")
    assert "Training is complete and saved" in worker.describe_error(caught.value)
    assert saved_steps(run) == [2] and run.result["status"] != "completed" and not run.export_dir.exists()
    assert (jobs.export(run, "merged") / "model_index.json").exists()


@pytest.mark.slow
def test_the_rehearsal_meets_the_largest_bucket_first(jobs):
    greedy = ("model.adapter=planted.Greedy_wan", "data.buckets=[[32,32],[32,96]]", "train.steps=3")
    with pytest.raises(RuntimeError) as caught:
        jobs.train("wan_t2v", *greedy, "run.rehearse=true")
    said = worker.describe_error(caught.value)
    assert said.startswith("The host ran out of memory, while rehearsing a step on 1 × bucket 9×32×96")
    assert "vidtune plan" in said and "strategy=auto" in said
    assert vidtune.Run(jobs.folder / "run0").metrics == []
