"""A run whose clips have named inputs resumes exactly, and gives the same weights on one rank and on two."""

import json

import pytest
import torch
from PIL import Image

import ranks
from harness import assert_identical, steps_of, trained_weights, write_clip
from layouts import write_tar

pytestmark = pytest.mark.exhaustive

# Three clips on two ranks: every step accumulates, and has padding. A large eps keeps Adam from amplifying rounding.
COMMON = (
    *("wan_vace", "model.options.references=1", "select=lora", "ema.decay=0.5", "data.variants=2", "data.holdout=0"),
    *("train.steps=4", "train.batch_size=3", "optim.eps=1e-4", "optim.warmup_steps=0", "run.export=false"),
    *("validation.samples=2", "validation.inference_steps=1", "validation.levels=1", "data.max_skipped=0.5"),
)


@pytest.fixture
def sources(tmp_path):
    """The overrides for a manifest and for tar shards of the same clips, which differ in the inputs that they have."""
    folder, rows = tmp_path / "data", []
    for index in range(6):
        row = {"video": write_clip(folder / f"{index}.mp4", f"clip {index}", frames=12, seed=index)}
        Image.new("RGB", (24, 40), (40 * index, 0, 200)).save(row.setdefault("reference", folder / f"{index}.ref.png"))
        if index != 1:  # The last control is too short, so its clip is skipped.
            row["control"] = write_clip(folder / f"{index}.control.mp4", None, 11 if index == 5 else 12, seed=9 + index)
        for name, owners in (("mask", (1, 2)), ("loss_mask", (0, 2))):
            if index in owners:
                row[name] = folder / f"{index}.{name}.png"
                Image.linear_gradient("L").rotate(90 * index).resize((32, 32)).save(row[name])
        rows.append({"caption": f"clip {index}"} | {name: path.name for name, path in row.items()})
    (folder / "list.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "tars").mkdir()
    for number, keys in enumerate(("[0-2]", "[3-5]")):
        members = {path.name: path.read_bytes() for path in sorted(folder.glob(f"{keys}.*"))}
        write_tar(tmp_path / "tars" / f"{number}.tar", members)
    files = ("data=manifest", f"data.path={folder / 'list.jsonl'}")
    return files, ("data=webdataset", f"data.path={tmp_path / 'tars'}")


def test_a_run_with_inputs_resumes_exactly(jobs, sources):
    for source in sources:
        reference, config = jobs.witnessed(jobs.config(*COMMON, *source)), jobs.config(*COMMON, *source)
        assert jobs.witnessed(config, stop=2).result["step"] == 2
        assert_identical(jobs.witnessed(config), reference)


def test_two_ranks_train_the_weights_that_one_does_and_resume_exactly(jobs, sources):
    files, tars = sources
    # The ranks come first, so that it is they who fill the cache.
    cases = [(*files, "strategy=ddp"), (*files, "strategy=fsdp", "data.cache=false"), (*tars, "strategy=fsdp")]
    configs = [jobs.config(*COMMON, *case) for case in cases]
    interrupted = jobs.config(*COMMON, *cases[-1])
    *cached, streamed, _, resumed = ranks.train_all(
        [*configs, interrupted, interrupted], jobs.folder, 2, [0, 0, 0, 2, 0]
    )
    assert_identical(resumed, streamed)
    alone = jobs.train(*COMMON, *files, "data.cache=false")
    for run in cached:
        torch.testing.assert_close(trained_weights(run), trained_weights(alone), atol=2e-6, rtol=0)
        torch.testing.assert_close(steps_of(run, "loss"), steps_of(alone, "loss"), atol=0, rtol=1e-5)
        assert (run.dir / "samples" / "inputs" / "01-inputs.mp4").is_file()
