"""An export shares no file with its base, says what it needs, and is known for damaged when it is."""

import os
import resource
import shutil

import diffusers
import pytest
import yaml

import vidtune
from harness import Jobs, exhaustive
from vidtune.export.contents import find_damage, read_source
from vidtune.export.exporter import export_last
from vidtune.export.formats import other_components_bytes
from vidtune.jobs import export
from vidtune.utils import files
from vidtune.utils.tensor_files import read_shards, write_shards

pytestmark = pytest.mark.xdist_group("export_contents")
VAE = "vae/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def finished(tmp_path_factory, folder_of, clips):
    return Jobs(tmp_path_factory.mktemp("finished"), folder_of, clips).train("wan_t2v", "train.steps=1")


@pytest.fixture
def run(finished, tmp_path):
    return vidtune.Run(shutil.copytree(finished.dir, tmp_path / "run"))


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def contents_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in files_in(folder)}


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def drop_the_list_of_files(folder):
    """Leaves the card as the first release wrote it."""
    header, _, body = (folder / "README.md").read_text().partition("\n---\n")
    stored = yaml.safe_load(header)
    del stored["vidtune"]["files"]
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump(stored)}---\n{body}")


@pytest.mark.slow
def test_a_write_into_an_export_leaves_the_base_as_it_was(jobs, folder_of, tmp_path):
    # As in the hub's cache, the base's own files are links.
    blobs = shutil.copytree(folder_of("wan_t2v"), tmp_path / "blobs")
    base = shutil.copytree(blobs, tmp_path / "base", copy_function=os.symlink)
    before, modes = contents_of(blobs), [path.stat().st_mode for path in files_in(blobs)]
    run = jobs.train("wan_t2v", f"model.path={base}", "train.steps=1")
    assert (run.export_dir / VAE).read_bytes() == (base / VAE).read_bytes()
    for path in files_in(run.export_dir):
        path.write_bytes(b"edited")
        path.chmod(0o400)
    assert contents_of(blobs) == before and [path.stat().st_mode for path in files_in(blobs)] == modes


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["diffusers", "merged", *exhaustive("denoiser", "comfyui")])
def test_an_export_says_whether_it_needs_its_base(jobs, folder_of, tmp_path, capsys, kind):
    base = shutil.copytree(folder_of("wan_t2v"), tmp_path / "base")
    run = jobs.train("wan_t2v", f"model.path={base}", "select=lora", "train.steps=1", "run.export=false")
    out = jobs.export(run, kind)
    shutil.rmtree(base)
    assert find_damage(out) is None
    for text, name in ((capsys.readouterr().out, str(base)), ((out / "README.md").read_text(), "` base `")):
        (sentence,) = [line for line in text.splitlines() if "self-contained" in line]
        assert ("is self-contained" in sentence) == (kind == "merged")
        assert (name in sentence and "--format merged" in sentence) == (kind != "merged")
    if kind == "merged":
        assert diffusers.DiffusionPipeline.from_pretrained(out).vae


@pytest.mark.parametrize("listed", [True, False])
def test_each_missing_or_cut_file_is_found(run, listed):
    folder = run.export_dir
    if not listed:
        # Large denoisers are stored in several files.
        tensors = dict(read_shards(folder / "transformer", "diffusion_pytorch_model"))
        (folder / "transformer" / "diffusion_pytorch_model.safetensors").unlink()
        write_shards(folder / "transformer", "diffusion_pytorch_model", tensors.items(), limit=2**14)
        assert len(list(folder.glob("transformer/*.safetensors"))) > 1
        drop_the_list_of_files(folder)
    assert find_damage(folder) is None and read_source(folder).step == 1

    for path in files_in(folder):
        name, content = path.relative_to(folder).as_posix(), path.read_bytes()
        if name == "README.md":
            continue
        cut(path)
        assert find_damage(folder) == f"{name} is cut short or damaged"
        path.unlink()
        # Without the list, nothing says which vocabulary files a tokenizer had.
        if listed or name != "tokenizer/tokenizer.json":
            assert find_damage(folder).endswith("is missing"), name
        path.write_bytes(content)


def test_a_released_exports_link_to_a_deleted_base_is_found(run, tmp_path):
    drop_the_list_of_files(run.export_dir)
    original = (run.export_dir / VAE).rename(tmp_path / "vae.safetensors")
    (run.export_dir / VAE).symlink_to(original)
    assert find_damage(run.export_dir) is None
    original.unlink()
    assert find_damage(run.export_dir) == f"{VAE} is a link to a file that is gone"


def test_the_users_own_changes_are_not_damage(run, folder_of):
    shutil.copyfile(folder_of("wan_t2v") / "text_encoder" / "model.safetensors", run.export_dir / VAE)
    (run.export_dir / "scheduler" / "scheduler_config.json").write_text("{}")
    assert find_damage(run.export_dir) is None
    (run.export_dir / "README.md").write_text("# My model")
    assert find_damage(run.export_dir) is None


@pytest.mark.parametrize("by", ["training", "the verb"])
def test_a_damaged_export_is_kept_and_written_again(run, finished, jobs, by):
    cut(run.export_dir / VAE)
    (run.export_dir / "notes.txt").write_text("mine")
    if by == "training":
        export_last(run.config, jobs.adapter("wan_t2v"), run)
    else:
        export.run(run.config, str(run.dir), None, str(run.export_dir))
    assert contents_of(run.export_dir) == contents_of(finished.export_dir)
    assert (run.dir / "export-damaged" / "notes.txt").read_text() == "mine"


def test_a_whole_export_is_not_written_again(run, jobs, capsys):
    export_last(run.config, jobs.adapter("wan_t2v"), run)
    assert "already exported" in capsys.readouterr().out and list(run.dir.glob("export*")) == [run.export_dir]


def test_a_folder_called_export_elsewhere_is_not_moved(run, tmp_path):
    (theirs := tmp_path / "export").mkdir()
    (theirs / "notes.txt").write_text("mine")
    with pytest.raises(vidtune.UserError, match="already exists, and is kept"):
        export.run(run.config, str(run.dir), None, str(theirs))
    assert (theirs / "notes.txt").exists()


def test_a_bad_out_is_refused_before_the_model_is_opened(run):
    config = run.config
    config.model.path = str(run.dir / "gone")
    with pytest.raises(vidtune.UserError, match=r"result\.json/sub cannot be written: Not a directory.* --out"):
        export.run(config, str(run.dir), None, str(run.result_file / "sub"))


def test_a_disk_that_fills_is_named_by_the_folder_that_was_asked_for(run, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**15, limits[1]))
    try:
        for kind in ("merged", "denoiser"):  # One fails in a copy, and the other in safetensors.
            with pytest.raises(vidtune.UserError, match=rf"^{tmp_path}/out\b.*File too large"):
                export.run(run.config, str(run.dir), kind, str(tmp_path / "out"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [run.dir]


@pytest.mark.slow
def test_the_copies_count_towards_the_space_that_an_export_needs(run, jobs, tmp_path, monkeypatch):
    copied = [path for path in run.export_dir.glob("*/*.safetensors") if path.parent.name != "transformer"]
    size = sum(path.stat().st_size for path in copied)
    assert other_components_bytes(jobs.adapter("wan_t2v")) == size
    monkeypatch.setattr(files, "free_space", lambda _: size)
    with pytest.raises(vidtune.UserError, match=r"the export needs .*--out.*--format denoiser"):
        export.run(run.config, str(run.dir), None, str(tmp_path / "out"))
    assert list(tmp_path.iterdir()) == [run.dir]
    export.run(run.config, str(run.dir), "denoiser", str(tmp_path / "out"))
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["README.md", "transformer"]
