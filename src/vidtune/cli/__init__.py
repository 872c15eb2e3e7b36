"""The `vidtune` command. It builds the config and hands each job to `launch`, without importing torch.

`config_verbs` has the verbs that take overrides, `run_verbs` those that take a run folder, `convert_verb`,
`doctor_verb` and `prepare_verb` one each, and `help` their help.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vidtune.cli import config_verbs, convert_verb, doctor_verb, prepare_verb, run_verbs
from vidtune.cli.help import VERBS
from vidtune.errors import UserError, disk_problem, suggest
from vidtune.launch import cluster
from vidtune.utils import console
from vidtune.utils.signals import Interrupted
from vidtune.utils.streams import forgiving_stream, protect_standard_streams


def main() -> None:
    """Run the command in `sys.argv`.

    The exit status is 1 after a UserError or a plan that does not fit, 2 after a wrong flag, and 75 if a signal stopped
    a run that can be resumed.
    """
    protect_standard_streams()
    arguments = [argument for argument in sys.argv[1:] if argument != "--json"]
    with _json_answer(enabled="--json" in sys.argv) as answer:
        try:
            verb, arguments = split_verb(arguments)
            if verb == "doctor":
                doctor_verb.run(arguments, answer)
            elif verb == "convert":
                answer |= convert_verb.run(arguments)
            elif verb == "prepare":
                answer |= prepare_verb.run(arguments)
            elif verb is not None and verb in run_verbs.VERBS:
                answer |= run_verbs.run(verb, arguments)
            else:
                config_verbs.run(verb, arguments, answer)
        except (UserError, OSError) as error:
            message = str(error) if isinstance(error, UserError) else disk_problem(error)
            if message is None:
                raise
            answer["error"] = message
            cluster.print_error(message)
            sys.exit(1)
        except Interrupted as stop:
            answer["error"] = str(stop)
            console.alert(str(stop))
            sys.exit(stop.exit_code)
        except KeyboardInterrupt:
            sys.exit(130)  # This came before or between jobs, where there is nothing to save.
        if answer.get("fits") is False:
            sys.exit(1)


def split_verb(arguments: list[str]) -> tuple[str | None, list[str]]:
    """Return the verb, or None if the command has none, and the arguments that follow it."""
    if not arguments or "=" in arguments[0] or arguments[0].startswith(("-", "~")):
        return None, arguments
    if arguments[0] not in VERBS:
        raise UserError(f"{arguments[0]} is not a verb or a key=value override. {suggest(arguments[0], VERBS)}")
    return arguments[0], arguments[1:]


@contextmanager
def _json_answer(enabled: bool) -> Iterator[dict[str, Any]]:
    """Yield a dict for the verb's result, and print it as JSON at the end if `enabled`, even after an error.

    Everything else that this process and its children print then goes to standard error.
    """
    answer: dict[str, Any] = {}
    if not enabled:
        yield answer
        return
    with forgiving_stream(os.dup(sys.stdout.fileno()), like=sys.stdout) as output:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        try:
            yield answer
        finally:
            if cluster.rank() == 0:
                print(json.dumps(answer), file=output)
