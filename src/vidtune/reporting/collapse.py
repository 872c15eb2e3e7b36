"""Says whether a run has collapsed, so that no table names it as the winner without saying so."""

from vidtune.errors import UserError
from vidtune.reporting.reading import RunSummary
from vidtune.reporting.scores import stored_scores
from vidtune.runs import records
from vidtune.runs.collapse import Collapse, check_samples
from vidtune.runs.folder import Run


def collapse_of(run: Run | RunSummary) -> str | None:
    """Return what is wrong with a run's latest samples, or None if nothing is, or if the run has none.

    The words complete "its samples are", as "black", "frozen or flickering" and "all alike" do. They come from the
    checks that training recorded. If it recorded none, the latest videos are decoded and compared with those of step 0.
    The checks of `vidtune evaluate` count instead if they are of a later step, or found a fault at the same one.
    """
    collapse = latest_check(run)
    return collapse.fault if collapse else None


def latest_check(run: Run | RunSummary) -> Collapse | None:
    """Return the result of the checks on a run's latest samples, or None if it has none that can be checked."""
    try:
        return _latest_check(Run(run.dir))
    except UserError:
        return None  # The report lists a damaged run as such, and a missing video is no sign of collapse.


def _latest_check(run: Run) -> Collapse | None:
    samples = records.sample_records(run.dir)
    latest = samples[-1].step if samples else 0
    scores = stored_scores(run.dir)
    if scores and (scored := scores.models[-1]).step <= run.result.get("step", 0):
        is_newer = scored.step > latest
        if is_newer or (scored.step == latest and scored.collapse.fault):
            return scored.collapse
    for line in reversed(run.metrics):
        if line["step"] >= latest and (collapse := Collapse.from_metrics(line)):
            return collapse
    if latest and samples[0].step == 0 and samples[-1].videos:
        return check_samples(samples[-1], samples[0])
    return None
