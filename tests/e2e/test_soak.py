"""A run that is killed at random moments still ends at the weights of an unbroken one."""

import json
import subprocess
import sys

import pytest

from harness import (
    ROOT,
)


@pytest.mark.exhaustive
def test_a_short_soak(tmp_path):
    soak = (sys.executable, ROOT / "benchmarks" / "soak.py", tmp_path / "soak", "--kills=3")
    done = subprocess.run(soak, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["kills"] == 3
