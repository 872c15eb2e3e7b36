"""The doctor's report, as a dictionary for `--json` and as plain text to paste into a bug report.

It names no host and no user, and quotes only the environment variables that are listed here.
"""

import collections
import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from vidtune.config.redaction import without_secrets
from vidtune.doctor.checks import CHECKS
from vidtune.doctor.findings import FAILED, PASSED, SKIPPED, WARNING, Finding

_PACKAGES = (
    *("vidtune", "torch", "triton", "diffusers", "transformers", "accelerate", "peft"),
    *("deepspeed", "torchao", "bitsandbytes", "xformers", "flash-attn"),
)
_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
    *("OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE"),
)


def build_report(findings: Mapping[str, Finding], seconds: float, complete: bool = True) -> dict[str, Any]:
    """Return the fields that `--json` prints. `complete` is false if the doctor was stopped before its last check."""
    checks = []
    for name, finding in findings.items():
        remedy = finding.remedy or (CHECKS[name].remedy if finding.status == FAILED else "")
        public = dataclasses.replace(finding, detail=_public(finding.detail), remedy=_public(remedy))
        checks.append({"name": name, **dataclasses.asdict(public)})
    return {
        "passed": complete and all(finding.status != FAILED for finding in findings.values()),
        "complete": complete,
        "seconds": round(seconds),
        "system": {
            "os": platform.platform(),
            "python": platform.python_version(),
            "cores": psutil.cpu_count(),
            "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        },
        "versions": package_versions(),
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "checks": checks,
    }


def format_report(report: Mapping[str, Any]) -> str:
    """Return the report as text: the machine, a line for each check, and then each problem with its remedy."""
    system, checks = report["system"], report["checks"]
    lines = [
        "vidtune doctor",
        f"System: {system['os']}, Python {system['python']}, {system['cores']} cores, {system['memory_gib']} GiB",
        "Versions: " + ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
    ]
    if report["environment"]:
        lines.append("Environment: " + " ".join(f"{name}={value}" for name, value in report["environment"].items()))
    lines.append("")

    width = max((len(check["name"]) for check in checks), default=0)
    for check in checks:
        status = check["status"].upper() if check["status"] in (FAILED, WARNING) else check["status"]
        summary = check["detail"].partition("\n")[0]
        if check["status"] == SKIPPED and check["remedy"]:
            summary += f": {check['remedy']}"
        lines.append(f"{status:<8} {check['name']:<{width}}  {summary}")

    for check in checks:
        if check["status"] in (FAILED, WARNING):
            lines += ["", f"{check['status'].upper()}: {check['name']}", format_problem(check)]

    counts = collections.Counter(check["status"] for check in checks)
    totals = f"{counts[PASSED]} passed, {counts[FAILED]} failed, {counts[WARNING]} warned and {counts[SKIPPED]} skipped"
    lines += ["", f"{totals}, in {report['seconds']} s."]
    if not report["complete"]:
        lines.append("The doctor was stopped, so the other checks did not run.")
    return "\n".join(lines)


def format_problem(check: Mapping[str, Any]) -> str:
    """Return the whole detail and the remedy of one of the report's checks, indented."""
    return textwrap.indent(f"{check['detail']}\nWhat to do: {check['remedy']}", "    ")


def package_versions() -> dict[str, str]:
    """Return the versions of the installed packages that matter to training, without importing them."""
    versions = {}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _public(text: str) -> str:
    """Remove the credentials in URLs, and the user's home folder, which tracebacks and paths would show."""
    home = re.escape(str(Path.home()))
    return re.sub(rf"(?<![\w/.-]){home}(?![\w.-])(?<!/)", "~", without_secrets(text))
