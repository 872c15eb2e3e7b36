"""The verb `doctor`: has workers perform the checks, turns a crash or a hang into a failure, and prints the report."""

import argparse
import itertools
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vidtune.cli.help import verb_parser
from vidtune.config.compose import compose
from vidtune.config.schema import Config
from vidtune.doctor.checks import DRIVER, Check, select_checks
from vidtune.doctor.findings import FAILED, SKIPPED, Finding, Journal, skipped_for_needs
from vidtune.doctor.report import build_report, format_problem, format_report
from vidtune.errors import UserError
from vidtune.launch import cluster, launcher
from vidtune.utils import console

_DEFAULT_TIMEOUT = 180
_MAX_TIMEOUT = 86400
_LINES_QUOTED = 8


def run(arguments: list[str], answer: dict[str, Any]) -> None:
    """Perform the checks, print the report and put it into `answer`, even if a signal stops the doctor part way.

    Raises:
        UserError: If a check has failed. Under an outside launcher only the first rank raises it, because torchrun
            stops all ranks as soon as one fails, and the first may not have printed the report by then.
    """
    options = parse(arguments)
    checks = select_checks(options.only, cluster.under_launcher())
    alone, on_ranks = ([check for check in checks if check.on_ranks == together] for together in (False, True))
    config = compose()
    cluster.refuse_conflicts(config.strategy.processes)

    started, complete = time.monotonic(), False
    with tempfile.TemporaryDirectory(prefix="vidtune-doctor-") as folder:
        journal = Journal(Path(folder))
        try:
            # Each rank numbers its own launches downwards, so that all ranks agree on the numbers of the shared ones.
            _perform(alone, config, journal, options.timeout, itertools.count(-1, -1))
            _tell_own_failures(journal.findings())
            _perform(on_ranks, config, journal, options.timeout, itertools.count())
            complete = True
        finally:
            answer |= build_report(journal.findings(), time.monotonic() - started, complete)
            console.say(f"\n{format_report(answer)}")

    failed = [check["name"] for check in answer["checks"] if check["status"] == FAILED]
    if failed and cluster.rank() == 0:
        raise UserError(f"These checks failed: {', '.join(failed)}.")


def parse(arguments: list[str]) -> argparse.Namespace:
    """Parse the verb's flags. `--help` prints the help and exits, and a wrong flag exits with status 2."""
    parser = verb_parser("doctor")
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="CHECK",
        help="perform only this check, by its name in the report, and those that it needs; may be repeated",
    )
    parser.add_argument(
        "--timeout",
        type=int,
        default=_DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help=f"the time after which a check counts as hanging (default: {_DEFAULT_TIMEOUT})",
    )
    options = parser.parse_args(arguments)
    if not 1 <= options.timeout <= _MAX_TIMEOUT:
        parser.error(f"--timeout {options.timeout} must be from 1 to {_MAX_TIMEOUT} seconds")
    return options


def _perform(checks: Sequence[Check], config: Config, journal: Journal, timeout: int, launches: Iterator[int]) -> None:
    """Give each check a finding. They share one set of workers, which is started anew after a check that ends it."""
    while pending := _pending(checks, journal):
        launch = next(launches)
        starts_ranks = pending[0].on_ranks and not cluster.under_launcher()
        try:
            launcher.run_job(
                "doctor",
                config,
                processes=journal.findings()[DRIVER].values["ranks"] if starts_ranks else 1,
                names=[check.name for check in pending],
                folder=str(journal.folder),
                launch=launch,
                timeout=timeout,
                under_launcher=cluster.under_launcher(),
            )
        except UserError as error:
            findings = journal.findings()
            # If every check has a finding, the workers failed as they ended, which a training job would do too.
            culprit, *rest = [check for check in pending if check.name not in findings] or pending[-1:]
            failure = Finding(FAILED, _explain(str(error), journal, launch, culprit))
            journal.add(culprit.name, failure)
            if culprit.on_ranks:
                _tell_own_failures({culprit.name: failure})
            if not journal.started_marker(launch).exists():
                for check in rest:
                    journal.add(check.name, Finding(SKIPPED, f"the processes for `{culprit.name}` did not start"))


def _pending(checks: Sequence[Check], journal: Journal) -> list[Check]:
    """Return the checks that have no finding yet, after recording the leading ones that need no worker to skip them."""
    pending = [check for check in checks if check.name not in journal.findings()]
    if pending and pending[0].on_ranks and cluster.under_launcher():
        return pending  # The other ranks have other findings, and wait to hear of this one's.
    while pending and (skipped := skipped_for_needs(pending[0], journal.findings())):
        journal.add(pending.pop(0).name, skipped)
    return pending


def _tell_own_failures(findings: Mapping[str, Finding]) -> None:
    """Print the failures of a launcher's rank other than the first, since such a rank prints no report."""
    if cluster.rank() != 0:
        for check in build_report(findings, seconds=0)["checks"]:
            if check["status"] == FAILED:
                console.alert(f"FAILED on rank {cluster.rank()}: {check['name']}\n{format_problem(check)}")


def _explain(message: str, journal: Journal, launch: int, check: Check) -> str:
    """Say how a launch ended, from the launcher's `message` or a worker's stack, and what that worker printed last."""
    lines, process = message.splitlines(), 0
    if stacks := journal.stacks(launch):
        process = min(stacks)
        lines = _describe_stack(stacks[process])
    elif lines[0] == "The job crashed.":
        # The report's table shows only the first line, which should be the exception.
        exception = next((line for line in lines[2:] if not line.startswith(" ")), "an exception")
        lines[0] = f"it raised {exception}"

    output = journal.output_file(launch, process)
    printed = output.read_text(errors="replace").splitlines() if output.exists() else []
    if printed := [line for line in printed if line.strip() and line not in lines][-_LINES_QUOTED:]:
        lines += ["Its last output was:", *(f"  {line}" for line in printed)]
    if check.on_ranks and cluster.under_launcher():
        lines.append("If another rank failed first, it has printed its own message.")
    return "\n".join(lines)


def _describe_stack(dump: str) -> list[str]:
    """Return what happened and the innermost frames, from what faulthandler wrote."""
    headline = dump.partition("\n")[0]
    what = "it did not finish in time (see --timeout)" if "Timeout" in headline else f"it crashed ({headline})"
    # The thread that crashed is marked as the current one. After a timeout none is, and the main thread comes last.
    threads = [block for block in dump.split("\n\n") if "most recent call first" in block] or [""]
    thread = next((block for block in threads if "Current thread" in block), threads[-1])
    return [what, *[line for line in thread.splitlines() if line.startswith("  File")][:_LINES_QUOTED]]
