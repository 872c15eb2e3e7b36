import vidtune
from layouts import LAYOUTS
from vidtune.jobs import data as data_job


def test_one_column_can_be_both_the_id_and_the_caption(jobs, tmp_path):
    LAYOUTS["webvid_flat"](jobs.clips, tmp_path / "flat")
    overrides = ("data=webvid", f"data.path={tmp_path / 'flat'}", f"data.sheet={tmp_path / 'sheet.png'}")
    clips = data_job.run(vidtune.compose(*overrides, "data.caption_column=videoid"))["clips"]
    assert [clip["caption"] for clip in clips] == ["1", "2"]
