"""The command of a finished run says when its export is damaged, and names a command that writes it again."""

import os
import shlex
import shutil

import pytest
from safetensors.torch import load

import vidtune
from harness import FAULTS, forked_command, largest_difference


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["deleted", "cut"])
@pytest.mark.exhaustive
def test_the_named_command_restores_the_export(jobs, tmp_path, capsys, damage):
    # An adapter from outside is imported only with --config-dir, so the command has to repeat that.
    run = jobs.train("wan_t2v", "select=lora", "train.steps=1", "model.adapter=planted.Greedy_wan")
    file = run.export_dir / "pytorch_lora_weights.safetensors"
    whole = load(file.read_bytes())
    capsys.readouterr()
    vidtune.train(run.config, [FAULTS])
    assert "vidtune export" not in capsys.readouterr().out

    if damage == "deleted":
        shutil.rmtree(run.export_dir)
    else:
        os.truncate(file, file.stat().st_size // 2)
    vidtune.train(run.config, [FAULTS])
    warning, _, command = capsys.readouterr().out.partition("To write it again: vidtune ")
    assert ("it is missing" if damage == "deleted" else f"{file.name} is cut short") in warning
    forked_command(*shlex.split(command), cwd=tmp_path)
    assert largest_difference(load(file.read_bytes()), whole) == 0
