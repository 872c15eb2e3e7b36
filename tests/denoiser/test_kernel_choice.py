"""All ranks use one attention kernel, a resumed run keeps it, and a missing library comes with its install command."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from vidtune import UserError
from vidtune.denoiser import attention
from vidtune.denoiser.attention import SMALL_SHAPE, choose_kernel
from vidtune.runs.folder import update_result
from vidtune.utils.modules import CPU


@pytest.fixture
def choose_on_two_ranks(monkeypatch):
    """Each rank is a thread, with made-up seconds or reasons for failing for each kernel of its GPU."""
    rank, barrier, values = threading.local(), threading.Barrier(2, timeout=60), [None, None]
    monkeypatch.setattr(attention, "_time_kernel", lambda name, *_: rank.timings.get(name, "not installed"))

    def all_gather(value):
        values[rank.index] = value
        barrier.wait()
        gathered = list(values)
        barrier.wait()
        return gathered

    def choose(*timings, setting="auto", previous=None):
        def on_rank(index):
            rank.index, rank.timings = index, timings[index]
            try:
                return choose_kernel(
                    setting, SMALL_SHAPE, torch.bfloat16, torch.device("cuda"), all_gather, previous
                ).name
            except UserError as error:
                return str(error).splitlines()[0]

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(on_rank, range(2)))

    return choose


def test_ranks_take_the_kernel_that_is_fastest_on_the_slowest_of_them(choose_on_two_ranks):
    first, second = {"flash": 1, "cudnn": 2, "efficient": 3}, {"flash": 5, "cudnn": 2, "efficient": 1}
    assert choose_on_two_ranks(first, second) == ["cudnn"] * 2


def test_a_kernel_that_fails_on_one_rank_is_used_by_none(choose_on_two_ranks):
    first, second = {"flash": 1, "efficient": 3}, {"flash": "too old", "efficient": 3}
    assert choose_on_two_ranks(first, second) == ["efficient"] * 2
    assert choose_on_two_ranks(first, second, setting="flash") == ["speed.attention=flash cannot run here: too old"] * 2


@pytest.mark.parametrize(("previous", "chosen"), [("efficient", "efficient"), ("cudnn", "flash"), ("math", "flash")])
def test_an_earlier_choice_is_kept_if_it_is_fused_and_still_runs(choose_on_two_ranks, capsys, previous, chosen):
    timings = {"flash": 1, "efficient": 3, "math": 9}
    assert choose_on_two_ranks(timings, timings, previous=previous) == [chosen] * 2
    assert ("cudnn, cannot run here" in capsys.readouterr().out) == (previous == "cudnn")


@pytest.mark.slow
@pytest.mark.parametrize(("first_setting", "resumed_with"), [("auto", "efficient"), ("flash", "flash")])
def test_a_resumed_run_keeps_the_kernel_that_auto_chose(jobs, first_setting, resumed_with, monkeypatch):
    run = jobs.train("wan_t2v", f"speed.attention={first_setting}", "run.export=false")
    # Only one fused kernel runs on a CPU, so this stands for a job that began on a GPU. Its calls fall back to flash.
    update_result(run, attention="efficient")
    monkeypatch.setattr(attention, "_time_kernel", lambda *_: 1.0)
    jobs.train("wan_t2v", "run.export=false", "train.steps=3", f"run.dir={run.dir}")
    assert (run.result["resumed_from"], run.result["attention"]) == (2, resumed_with)


@pytest.mark.parametrize(("cuda", "hip", "index"), [("12.6", None, "cu126"), (None, "7.1.52802", "rocm7.1")])
def test_a_missing_xformers_comes_with_the_command_for_this_build_of_torch(monkeypatch, cuda, hip, index):
    monkeypatch.setitem(attention._LIBRARIES, "xformers", attention._Library(("not_xformers.ops",), "attend"))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    with pytest.raises(UserError, match=rf"pip install xformers && pip install -U mslk --index-url \S+/whl/{index}\n"):
        choose_kernel("xformers", SMALL_SHAPE, torch.float32, CPU)
