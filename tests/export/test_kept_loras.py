"""The LoRA file that `checkpoint.keep_lora` writes at every save."""

import pytest
from safetensors import safe_open
from safetensors.torch import load_file

import ranks
import vidtune
from harness import exhaustive, hidden_files, largest_difference, saved_steps
from vidtune.export import formats

pytestmark = pytest.mark.slow
KEEPS = ("select=lora", "select.rank=2", "select.alpha=1", "checkpoint.every_steps=1", "checkpoint.keep_last=1")
USUAL = (*KEEPS, "checkpoint.keep_lora=diffusers", "train.steps=3", "ema.decay=0.5", "optim.lr=3e-2")


def kept(run):
    return {
        path.name.removeprefix(run.dir.name): load_file(path) for path in sorted(run.lora_dir.glob("[!.]*.safetensors"))
    }


def exported(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


@pytest.mark.parametrize("format", ["comfyui", *exhaustive("diffusers")])
def test_each_save_leaves_the_file_that_an_export_would_write(jobs, format):
    run = jobs.train("wan_t2v", *USUAL, f"checkpoint.keep_lora={format}", "data.trigger=ohwx", "run.export=false")
    files, ending = kept(run), "-comfyui" * (format == "comfyui") + ".safetensors"
    assert saved_steps(run) == [3] and list(files) == [f"-step-0000000{step}{ending}" for step in (1, 2, 3)]
    first, second, last = files.values()
    assert largest_difference(last, exported(jobs.export(run, format))) == 0 < largest_difference(first, second)
    with safe_open(min(run.lora_dir.iterdir()), "pt") as file:
        assert file.metadata().items() >= {"step": "1", "rank": "2", "trigger": "ohwx", "weights": "ema"}.items()


@pytest.mark.exhaustive
def test_a_job_that_dies_while_it_writes_a_file_leaves_none_and_the_next_one_writes_it(jobs, monkeypatch):
    unbroken, folder, write = jobs.train("wan_t2v", *USUAL), jobs.folder / "broken", formats.write_lora

    def dying_at_step_2(path, *rest):
        if "step-00000002" in path.name:
            path.write_bytes(b"half")
            path.with_name(f".{'0' * 12}.{path.name[14:]}").write_bytes(b"what a killed process leaves")
            raise RuntimeError("killed")
        write(path, *rest)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="killed"):
        patch.setattr(formats, "write_lora", dying_at_step_2)
        jobs.train("wan_t2v", *USUAL, f"run.dir={folder}")
    assert list(kept(vidtune.Run(folder))) == ["-step-00000001.safetensors"]
    run = jobs.train("wan_t2v", *USUAL, f"run.dir={folder}")
    assert list(kept(run)) == list(kept(unbroken)) and hidden_files(run) == []
    assert all(largest_difference(tensors, kept(unbroken)[name]) == 0 for name, tensors in kept(run).items())


@pytest.mark.exhaustive
def test_a_file_from_after_a_damaged_checkpoint_is_set_aside_and_made_again(jobs):
    settings = (*USUAL, "checkpoint.keep_last=2", "run.export=false")
    run = jobs.train("wan_t2v", *settings, "train.steps=2")
    before = kept(run)["-step-00000002.safetensors"]
    (run.checkpoints[-1] / "weights.safetensors").write_bytes(b"damaged")
    jobs.train("wan_t2v", *settings, "optim.lr=1e-2", f"run.dir={run.dir}")
    (superseded,) = run.lora_dir.glob("*.superseded")
    assert largest_difference(load_file(superseded), before) == 0
    assert largest_difference(kept(run)["-step-00000002.safetensors"], before) > 0 and len(kept(run)) == 3


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("miniature", "setting", "message"),
    [
        ("wan_t2v", "select=full", "trains only a LoRA"),
        ("wan_t2v", "select.modules=[proj_out]", "trained in full"),
        ("cogvideox_t2v", "select.rank=2", "key names"),
        ("wan_t2v", "model.adapter=own_code.Bottlenecks", "trains only a LoRA"),
    ],
)
def test_a_run_whose_weights_the_file_cannot_hold_is_refused_before_it_trains(jobs, miniature, setting, message):
    with pytest.raises(vidtune.UserError, match=f"(?s)checkpoint.keep_lora.*{message}"):
        jobs.train(miniature, "select=lora", setting, "checkpoint.keep_lora=comfyui")
    assert not list(jobs.folder.glob("run*/checkpoints"))


@pytest.mark.exhaustive
def test_a_schedule_free_run_keeps_the_weights_that_it_exports(jobs):
    run = jobs.train("wan_t2v", *KEEPS, "checkpoint.keep_lora=diffusers", "optim.name=schedule_free", "train.steps=3")
    assert largest_difference(kept(run)["-step-00000003.safetensors"], exported(run.export_dir)) == 0


@pytest.mark.exhaustive
def test_every_strategy_keeps_the_files_of_one_process(jobs):
    settings = (*USUAL, "train.steps=2", "optim.eps=1e-4", "run.export=false")
    alone = kept(jobs.train("wan_t2v", *settings))
    # With no room for the background, the ranks write each checkpoint together.
    cases = [("strategy=ddp",), ("strategy=zero3",), ("strategy=fsdp", "checkpoint.background_gib=0")]
    for run in ranks.train_all([jobs.config("wan_t2v", *settings, *case) for case in cases], jobs.folder, 2):
        assert list(kept(run)) == list(alone) != []
        assert all(largest_difference(tensors, alone[name]) < 1e-4 for name, tensors in kept(run).items())
