"""The command line. It settles the config and hands each job to `launch`, without importing torch."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vidtune.cli import config_verbs, run_verbs
from vidtune.cli.help import VERBS
from vidtune.errors import UserError, suggest
from vidtune.launch import cluster
from vidtune.utils.signals import Interrupted


def main() -> None:
    arguments = [argument for argument in sys.argv[1:] if argument != "--json"]
    with _answering(as_json="--json" in sys.argv) as answer:
        try:
            verb, arguments = split_verb(arguments)
            if verb in run_verbs.VERBS:
                answer |= run_verbs.run(verb, arguments)
            else:
                config_verbs.run(verb, arguments, answer)
        except UserError as error:
            answer["error"] = str(error)
            cluster.report(str(error))
            sys.exit(1)
        except Interrupted as stop:
            answer["error"] = str(stop)
            print(stop, file=sys.stderr)
            sys.exit(stop.exit_code)
        except KeyboardInterrupt:
            sys.exit(130)  # Before or between jobs, where there is nothing to save.
        if answer.get("fits") is False:
            sys.exit(1)


@contextmanager
def _answering(as_json: bool) -> Iterator[dict[str, Any]]:
    """With --json, all that this process and its children print goes to standard error, except the answer."""
    answer: dict[str, Any] = {}
    if not as_json:
        yield answer
        return
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as output:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        try:
            yield answer
        finally:
            if cluster.rank() == 0:
                print(json.dumps(answer), file=output)


def split_verb(arguments: list[str]) -> tuple[str, list[str]]:
    if not arguments or "=" in arguments[0] or arguments[0].startswith(("-", "~")):
        return "train", arguments
    if arguments[0] not in VERBS:
        raise UserError(f"{arguments[0]} is not a verb or a key=value override. {suggest(arguments[0], VERBS)}")
    return arguments[0], arguments[1:]
