"""Says whether a run has collapsed, so that no table names it as the winner without saying so."""

import contextlib

from vidtune.errors import UserError
from vidtune.reporting.scores import stored_scores
from vidtune.runs import records
from vidtune.runs.collapse import Collapse, check_samples
from vidtune.runs.folder import Run


def collapse_of(run: Run, step: int | None = None) -> str | None:
    """Return what is wrong with a run's samples of `step`, or else its latest, in words such as "black".

    The result is None if nothing is wrong with them, or if there are none.
    """
    checked = check_run(run, step)
    return checked[1].fault if checked else None


def check_run(run: Run, step: int | None = None) -> tuple[int, Collapse] | None:
    """Return the step and the result of the checks on a run's samples of `step`, or else on its latest.

    Training and `vidtune evaluate` each record such checks, and a fault that either found counts. If training recorded
    none, its videos are decoded and compared with those of step 0. The result is None if nothing can be checked.
    """
    try:
        samples = {index.step: index for index in records.sample_records(run.dir) if index.videos}
        logged = {line["step"]: found for line in run.metrics if (found := Collapse.from_metrics(line))}
        scores = stored_scores(run.dir)
        # A run that went back to an earlier checkpoint no longer has the weights of the later scores.
        models = [model for model in scores.models if model.step <= run.result.get("step", 0)] if scores else []
    except UserError:
        return None  # The report lists a damaged run as such.
    scored = {model.step: model.collapse for model in models}
    if step is None:
        step = max([*samples, *logged, *scored], default=0)
    results = [found[step] for found in (scored, logged) if step in found]
    if step and step not in logged and {0, step} <= samples.keys():
        with contextlib.suppress(UserError):  # A missing video is no sign of collapse.
            results.append(check_samples(samples[step], samples[0]))
    return (step, max(results, key=lambda result: bool(result.fault))) if results else None
