"""Several ranks share out the files of a checkpoint. This file is also the script that those ranks run."""

import errno
import json
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import vidtune
from forking import Fork
from vidtune.checkpoint import parallel_write
from vidtune.distributed.context import DistContext, leave_process_group
from vidtune.utils import tensor_files

LIMIT = 5000


def groups(poisoned=False):
    values = torch.arange(12 * 600.0).view(12, 600)
    if poisoned:
        values[2, 0] = torch.nan  # This is in the second file, which is the second rank's.
    return {
        "weights": [(f"layer{number}", row) for number, row in enumerate(values)],
        "optimizer": [
            ("layer0/codes", torch.arange(7, dtype=torch.uint8)),
            ("layer0/empty", torch.zeros(0, 3)),
            ("layer0/half", torch.arange(6.0).view(2, 3).T.bfloat16()),
            ("layer0/step", torch.tensor(3.0)),
        ],
        "ema": [],
    }


def write_on_this_rank(case, dist):
    """Write a checkpoint's tensors, and return the sizes of the files that this rank wrote, and its result."""
    # The other ranks of "local" look for the folder on a disk that does not have it.
    folder = Path(case if case != "local" or dist.rank == 0 else "elsewhere")
    written = []

    def write_file(path, tensors):
        if case == "full" and dist.rank == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(sum(tensor.nbytes for tensor in tensors.values()))
        return real_write_file(path, tensors)

    parallel_write.write_file = write_file
    try:
        result = parallel_write.write_tensors(folder, groups(poisoned=case == "nan"), 7, dist)
    except (vidtune.UserError, OSError) as error:
        result = str(error)
    return written, result


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for case in ("shared", "local", "nan", "full"):
        (folder / case).mkdir()
    support = Path(__file__).parents[1] / "support"
    with Fork([support / "start_ranks.py", 2, __file__], folder, {"PYTHONPATH": str(support)}) as fork:
        done = fork.finish()
    assert done.returncode == 0, done.stderr
    return folder, json.loads(done.stdout.splitlines()[-1])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("case", ["shared", "local"])
def test_the_files_are_those_of_one_writer_and_their_checksums_are_right(outcomes, tmp_path, case):
    folder, results = outcomes
    for stem, named in groups().items():
        tensor_files.write_shards(tmp_path, stem, named, limit=LIMIT)
    assert contents(folder / case) == contents(tmp_path) and len(contents(tmp_path)) == 9

    (first_files, digests), (second_files, _) = results[case]
    assert digests.keys() == contents(tmp_path).keys()
    listing = "".join(f"{digest}  {name}\n" for name, digest in digests.items())
    subprocess.run(["sha256sum", "--check", "--quiet"], input=listing, text=True, cwd=folder / case, check=True)
    if case == "shared":
        assert 0.4 < sum(second_files) / sum(first_files + second_files) < 0.6
    else:
        assert second_files == []


@pytest.mark.slow
@pytest.mark.parametrize(("case", "message"), [("nan", "layer2 is not finite after step 7"), ("full", "No space left")])
def test_one_writers_failure_is_raised_on_every_rank(outcomes, case, message):
    assert [message in result for _, result in outcomes[1][case]] == [True, True]


def test_a_tensor_is_saved_as_it_was_when_it_was_handed_over(tmp_path):
    def from_one_buffer():
        buffer = torch.zeros(4)
        for number in range(3):
            yield str(number), buffer.fill_(number)

    parallel_write.write_tensors(tmp_path, {"weights": from_one_buffer()}, 1, DistContext(torch.device("cpu")))
    assert [tensor[0] for tensor in tensor_files.read_shards(tmp_path, "weights").values()] == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("seconds_per_file", "warned"), [(0, False), (200, True)])
def test_the_rehearsal_warns_of_a_slow_disk(jobs, monkeypatch, capsys, seconds_per_file, warned):
    clock, write_file = types.SimpleNamespace(now=0.0), parallel_write.write_file

    def on_a_slow_disk(path, tensors):
        clock.now += seconds_per_file
        return write_file(path, tensors)

    monkeypatch.setattr(parallel_write, "write_file", on_a_slow_disk)
    monkeypatch.setattr("vidtune.training.rehearsal.time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    jobs.train("wan_t2v", "run.rehearse=true", "run.export=false", "checkpoint.background_gib=0")
    # The rehearsal's two files hold one of the model's two blocks, so a real checkpoint takes longer than their 7 min.
    minutes = re.findall(r"training will wait about (\d+) min", capsys.readouterr().out)
    assert [7 < int(number) < 14 for number in minutes] == [True] * warned


if __name__ == "__main__":
    tensor_files.SHARD_BYTES = LIMIT
    real_write_file = parallel_write.write_file
    context = DistContext.initialize()
    by_case = {
        case: context.all_gather(write_on_this_rank(case, context)) for case in ("shared", "local", "nan", "full")
    }
    if os.environ["RANK"] == "0":
        print(json.dumps(by_case), file=sys.stdout, flush=True)
    leave_process_group()
