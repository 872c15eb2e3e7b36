"""The doctor's checks one by one, in this process: each passes what is right and fails what is wrong."""

import os
from pathlib import Path

import pytest
import torch

import vidtune
from harness import ROOT
from vidtune.denoiser import attention
from vidtune.distributed.context import DistContext
from vidtune.distributed.torch_backend import TorchBackend
from vidtune.doctor import machine
from vidtune.doctor.checks import CHECKS, select_checks
from vidtune.doctor.findings import Finding, skipped_for_needs
from vidtune.doctor.other_ranks import RankFindings, check_other_ranks, worst_findings
from vidtune.doctor.report import build_report, format_report
from vidtune.jobs.doctor_training import Miniature
from vidtune.memory.offload import CopyStream

CPU = torch.device("cpu")


def test_every_preset_of_a_precision_or_a_strategy_is_checked():
    for group in ("precision", "strategy"):
        presets = {f"{group}={path.stem}" for path in (ROOT / "conf" / group).glob("*.yaml") if path.stem != "auto"}
        assert len(presets) > 5 and presets <= CHECKS.keys()


def test_a_check_needs_only_earlier_ones():
    names = list(CHECKS)
    assert all(names.index(need) < names.index(name) for name in names for need in CHECKS[name].needs)


def test_only_selects_a_check_with_all_that_it_needs():
    names = [check.name for check in select_checks(["strategy=zero2 precision=bf16"], under_launcher=False)]
    assert names == [
        *("libraries", "driver", "deepspeed", "reference select=lora", "precision=bf16", "links"),
        "strategy=zero2 precision=bf16",
    ]
    assert "other ranks" in [check.name for check in select_checks(["driver"], under_launcher=True)]
    with pytest.raises(vidtune.UserError, match="Did you mean strategy=fsdp"):
        select_checks(["strategy=fspd"], under_launcher=False)


def test_a_missing_extra_skips_its_checks_with_the_install_command(monkeypatch):
    monkeypatch.setattr(machine.importlib.util, "find_spec", lambda name: None)
    findings = dict.fromkeys(("links", "reference"), Finding("passed", ""))
    findings["deepspeed"] = machine.check_package("deepspeed", "deepspeed", "deepspeed")
    findings["strategy=zero2"] = skipped_for_needs(CHECKS["strategy=zero2"], findings)
    assert skipped_for_needs(CHECKS["strategy=fsdp"], findings) is None
    report = build_report(findings, seconds=1)
    assert report["passed"]
    assert "skipped  strategy=zero2  deepspeed is not installed: pip install deepspeed" in format_report(report)


def test_a_kernel_with_the_right_output_and_a_wrong_gradient_fails(monkeypatch):
    assert machine.check_attention("flash", CPU).status == "passed"
    right = attention.scaled_dot_product_attention

    def wrong(query, key, value):
        return right(query, 0.9 * key + 0.1 * key.detach(), value)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", wrong)
    finding = machine.check_attention("flash", CPU)
    assert finding.status == "failed" and "off by 1.0e-01" in finding.detail


def test_a_copy_that_loses_its_last_element_fails(monkeypatch):
    assert machine.copy_through_pinned_memory(CPU, 2**16).status == "passed"
    copy = CopyStream.copy
    monkeypatch.setattr(CopyStream, "copy", lambda self, pairs: copy(self, [(a[:-1], b[:-1]) for a, b in pairs]))
    assert machine.copy_through_pinned_memory(CPU, 2**16).status == "failed"


def test_a_disk_is_measured_without_a_trace_and_a_bad_one_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_DISK_BLOCKS", 1)
    finding = machine.check_disk(tmp_path / "outputs" / "run")
    assert finding.status != "failed" and finding.values["write_mb_per_second"] > 0
    assert list(tmp_path.iterdir()) == []

    (tmp_path / "file").touch()
    assert "cannot be written: Not a directory" in machine.check_disk(tmp_path / "file" / "outputs").detail
    monkeypatch.setattr(os, "fsync", lambda descriptor: os.pwrite(descriptor, b"lost bytes", 100))
    assert machine.check_disk(tmp_path).status == "failed"


def test_the_failures_and_versions_of_other_ranks_reach_the_first():
    good = RankFindings({"driver": Finding("passed", "")}, {"torch": "2.13.0", "deepspeed": "0.20.3"})
    bad = RankFindings({"driver": Finding("failed", "too old\nmore")}, good.versions)
    assert check_other_ranks([good, good]).status == "passed"
    assert check_other_ranks([good, good, bad]) == Finding("failed", "on rank 2, `driver`: too old")
    assert worst_findings([good, bad, good]) == bad.findings
    finding = check_other_ranks([good, good._replace(versions={"torch": "2.13.0"})])
    assert (finding.status, finding.detail) == ("warning", "rank 1 has no deepspeed, unlike rank 0")


def test_the_report_has_a_remedy_for_each_failure_and_no_secret(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    detail = f"{Path.home()}/env/x.py could not reach https://me:hunter2@example.org/a?key=hunter2 or /home/adam"
    report = build_report({name: Finding("failed", detail) for name in CHECKS}, seconds=1)
    text = format_report(report)
    assert not report["passed"] and all(check["remedy"] for check in report["checks"])
    assert "hunter2" not in text + str(report) and "NCCL_P2P_DISABLE=1" in text
    assert "~/env/x.py could not reach https://example.org/a or /home/adam" in text


def test_one_gpu_skips_context_parallelism(tmp_path):
    finding = Miniature(tmp_path, DistContext(CPU), ranks=1).train_and_compare(CHECKS["strategy.context_parallel=2"])
    assert finding == Finding("skipped", "needs an even number of ranks")


@pytest.fixture(scope="module")
def miniature(tmp_path_factory):
    trained = Miniature(tmp_path_factory.mktemp("doctor"), DistContext(CPU), ranks=1)
    assert trained.train_and_compare(CHECKS["reference"]).status == "passed"
    return trained


def reverse_one_gradient(backend):
    """The norm stays as it was."""
    backend._parameters["blocks.1.attn1.to_q.weight"].grad.neg_()


def halve_the_gradients(backend):
    """Clipping undoes this, so the weights stay as they were."""
    for parameter in backend._parameters.values():
        parameter.grad /= 2


def halve_the_learning_rate(backend):
    for group in backend._optimizer.param_groups:
        group["lr"] /= 2


@pytest.mark.slow
@pytest.mark.xdist_group("doctor")
@pytest.mark.parametrize(
    ("precision", "fault", "named", "not_named"),
    [
        ("fp32", halve_the_gradients, "the gradient norm is off by 5.0e-01", "the update"),
        ("bf16", reverse_one_gradient, "the gradient of blocks.1.attn1.to_q.weight", "the gradient norm"),
        ("bf16", halve_the_learning_rate, "the update is off", "the loss"),
    ],
)
def test_a_wrong_step_fails_even_within_the_limits_of_bf16(miniature, monkeypatch, precision, fault, named, not_named):
    step = TorchBackend.optimizer_step
    monkeypatch.setattr(TorchBackend, "optimizer_step", lambda self: fault(self) or step(self))
    check = CHECKS["precision=fp32"]._replace(name=fault.__name__, overrides=(f"precision={precision}",))
    finding = miniature.train_and_compare(check)
    assert finding.status == "failed" and named in finding.detail and not_named not in finding.detail, finding.detail
