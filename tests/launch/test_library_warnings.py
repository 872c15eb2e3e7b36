"""A job's output has none of the libraries' warnings about things that it does not use."""

import pytest

from harness import command
from planted_machine import in_every_interpreter


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_offline_job_does_not_warn_of_the_hub_kernel_of_bitsandbytes(tmp_path):
    done = command("plan", "select=lora", cwd=tmp_path, env=in_every_interpreter("avx512_bf16", tmp_path))
    assert "bitsandbytes finds AVX-512 with bf16" in done.stdout
    assert "kernels-community" not in done.stdout + done.stderr
