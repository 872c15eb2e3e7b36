"""Where `vidtune sample` puts its videos."""

import shutil
from pathlib import Path

import pytest

import vidtune
from harness import Jobs
from vidtune.data import video
from vidtune.jobs import sample

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sample_folder")]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, folder_of, clips):
    jobs = Jobs(tmp_path_factory.mktemp("finished"), folder_of, clips)
    return jobs.train("wan_t2v", "train.steps=1", "run.export=false")


@pytest.fixture
def run(finished, tmp_path):
    return vidtune.Run(shutil.copytree(finished.dir, tmp_path / "run"))


def sample_into(run, out=None, **settings):
    settings = {"prompts": ["a kite"], "inference_steps": 1, **settings}
    return sample.run(run.config, str(run.dir), out and str(out), base=False, settings=settings)


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize("explicit", [False, True])
def test_two_jobs_at_once_never_share_a_folder(run, tmp_path, monkeypatch, explicit):
    out, denoise, second = tmp_path / "out" if explicit else None, sample._denoise, []

    def with_a_second_job(*arguments):
        monkeypatch.setattr(sample, "_denoise", denoise)
        try:
            second.append(sample_into(run, out)["out"])
        except vidtune.UserError as error:
            second.append(str(error))
        return denoise(*arguments)

    monkeypatch.setattr(sample, "_denoise", with_a_second_job)
    first = sample_into(run, out)["out"]
    assert names_in(first) == ["00.mp4", "index.json"]
    assert second[0].startswith("Another job is writing" if explicit else f"{first}-2")


def test_a_link_to_a_new_disk_takes_the_videos(run, tmp_path):
    (tmp_path / "disk" / "lost+found").mkdir(parents=True)
    (tmp_path / "out").symlink_to("disk")
    sample_into(run, tmp_path / "out")
    assert names_in(tmp_path / "disk") == ["00.mp4", "index.json", "lost+found"]


def test_a_bad_out_is_refused_before_sampling(run, capsys):
    with pytest.raises(vidtune.UserError, match=r"cannot be written: Not a directory.* --out"):
        sample_into(run, run.result_file / "sub")
    assert "Sampling" not in capsys.readouterr().out


def test_a_full_disk_names_the_flag(run, tmp_path, monkeypatch):
    write = video.write
    monkeypatch.setattr(video, "write", lambda _, *rest: write(Path("/dev/full"), *rest))
    with pytest.raises(vidtune.UserError, match=r"out cannot be written: No space left on device.* --out"):
        sample_into(run, tmp_path / "out")
    assert names_in(tmp_path) == ["run"]


def test_a_refused_job_leaves_no_folder(run):
    with pytest.raises(vidtune.UserError, match="--samples"):
        sample_into(run, samples=0)
    assert names_in(run.dir / "sampled") == []
