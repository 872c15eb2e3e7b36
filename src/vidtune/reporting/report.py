"""`vidtune.Report`, which gives the page, the tables and the figures of `vidtune report` to Python as well."""

import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from vidtune.errors import UserError
from vidtune.reporting import strips, tables
from vidtune.reporting.curves import curves_of, metric_names, over_epochs, report_curves
from vidtune.reporting.page import write_page
from vidtune.reporting.ranking import rank_runs
from vidtune.reporting.reading import read_runs
from vidtune.runs.folder import Run
from vidtune.utils import console
from vidtune.utils.console import printable
from vidtune.utils.files import absolute_path
from vidtune.utils.generated import write_generated

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_STRIP_FRAMES = 5
_MAX_STRIPS_WRITTEN = 8
# The metadata that would otherwise make each file differ from the last by its date, for each format that is written.
_FORMATS = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


class Report:
    """The comparison of some runs, as a table and figures for a paper and as the HTML page of `vidtune report`.

    Runs that differ only in `train.seed` are averaged, and are labeled by what their names have in common. The runs
    are read once, when the report is made.

    Args:
        *runs: Runs, and folders that contain runs at any depth, such as a sweep's folder.

    Raises:
        TypeError: If no run or folder is given.
        UserError: If a folder holds no run.
    """

    def __init__(self, *runs: Run | str | Path) -> None:
        if not runs:
            raise TypeError("Report needs a run or a folder")
        self._folders = [absolute_path(str(run.dir if isinstance(run, Run) else run)) for run in runs]
        self._ranking = rank_runs(read_runs(self._folders))

    @property
    def caveats(self) -> list[str]:
        """What to know before trusting the ranking, such as that its winner has collapsed or that it has few clips."""
        return self._ranking.all_caveats

    def table(self) -> "pandas.DataFrame":
        """Return a row for each setting, best first, with its seeds averaged. docs/sweeps.md describes the columns."""
        import pandas  # It takes half a second to import.

        table = pandas.DataFrame(tables.table_rows(self._ranking)).set_index("run")
        return table.astype(dict.fromkeys(("group", "rank", "clips", "trainable_parameters"), "Int64"))

    def latex(self, *metrics: str) -> str:
        """Return the ranking as a LaTeX table, with a caption that says what its figures are. It needs booktabs.

        Args:
            *metrics: The metrics whose values at the last step get a column beside the held-out loss. The default is
                every metric that your own code logged at validations. The scores of `vidtune evaluate` have names such
                as "scores/drift".

        Raises:
            UserError: If no run has one of the metrics.
        """
        for metric in metrics:
            if not any(metric in run.metric_names for run in self._ranking.runs):
                raise self._no_such_metric(metric)
        # All the scores together are wider than a page.
        own = [name for name in tables.final_metrics(self._ranking.runs) if not name.startswith("scores/")]
        return tables.as_latex(self._ranking, metrics or own)

    def plot(self, metric: str = "val_loss", *, x: str = "step", ax: "Axes | None" = None) -> "Figure":
        """Draw a metric of each setting, as the mean over its seeds with a band of one standard deviation.

        Args:
            metric: Any name in the runs' metrics, or "val_loss_by_level" for the last held-out loss by noise level.
            x: "step" or "epoch".
            ax: The matplotlib axes to draw in. The default is a new figure as wide as one column of a paper.

        Returns:
            The matplotlib figure, which `savefig` writes as PDF, SVG or PNG.

        Raises:
            UserError: If no run has the metric, or if `x` is "epoch" and a run has not logged its epochs.
        """
        from vidtune.reporting import figures

        if x not in ("step", "epoch"):
            raise UserError(f"x={x!r} cannot be plotted. Use 'step' or 'epoch'.")
        curves = curves_of(self._ranking.groups, metric)
        if curves is None:
            raise self._no_such_metric(metric)
        return figures.plot_curves(over_epochs(curves) if x == "epoch" else curves, self._ranking.groups, ax)

    def strip(self, sample: int = 0, *, frames: int = _STRIP_FRAMES) -> "Figure":
        """Draw one sample as rows of frames: the real clip, the base model, and each setting at its lowest seed.

        Args:
            sample: The number of the sample, from 0.
            frames: The number of evenly spaced frames in each row.

        Returns:
            The matplotlib figure, which is as wide as a paper's page.

        Raises:
            UserError: If the runs have no such sample, or if one of its videos is damaged.
        """
        from vidtune.reporting import figures

        captions = strips.sample_captions(self._ranking.groups)
        if not captions:
            raise UserError("These runs have no samples to draw. Train with validation.samples or validation.prompts.")
        if sample not in range(len(captions)):
            raise UserError(f"There is no sample {sample!r}. These runs have samples 0 to {len(captions) - 1}.")
        if frames < 1:
            raise UserError(f"frames={frames} leaves nothing to draw. Give at least 1.")
        return figures.plot_strip(strips.read_strip(self._ranking.groups, captions[sample], frames))

    def write(self, out: str | Path | None = None) -> tuple[Path, Path]:
        """Write what `vidtune report` does: the page, and beside it a folder with the table, the curves and the strips.

        Args:
            out: The HTML file. The default is report.html in the first folder that the report was given.

        Returns:
            The paths of the page and of the folder. A file in the folder that you have edited is kept, with a warning.

        Raises:
            UserError: If `out` cannot be written, or is a file that is not a report.
        """
        page = absolute_path(str(out)) if out else self._folders[0] / "report.html"
        write_page(self._ranking, self._folders, page)
        folder = page.with_name(f"{page.stem}-paper")
        write_generated(folder, dict(self._paper_files()), "`vidtune report --out`")
        return page, folder

    def _paper_files(self) -> Iterator[tuple[str, bytes]]:
        yield "table.csv", tables.as_csv(tables.table_rows(self._ranking)).encode()
        if self._ranking.tables:
            yield "table.tex", self.latex().encode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "Glyph")
            for name, figure in self._figures():
                for suffix, metadata in _FORMATS.items():
                    figure.savefig(contents := io.BytesIO(), format=suffix, metadata=metadata)
                    yield f"{name}.{suffix}", contents.getvalue()
        if any(str(warning.message).startswith("Glyph") for warning in caught):
            console.warn("the figures' fonts lack some characters of the names or prompts, which are drawn as boxes.")

    def _figures(self) -> Iterator[tuple[str, "Figure"]]:
        names: set[str] = set()
        for curves in report_curves(self._ranking.groups):
            # A metric's name may hold any text, and some file systems ignore case.
            name = re.sub(r"[^a-z0-9_]+", "-", curves.metric.lower()).strip("-")[:80] or "metric"
            while name in names or name.startswith("strip-"):
                name = f"other-{name}"
            names.add(name)
            yield name, self.plot(curves.metric)
        count = len(strips.sample_captions(self._ranking.groups))
        for sample in range(min(count, _MAX_STRIPS_WRITTEN)):
            try:
                yield f"strip-{sample:02d}", self.strip(sample)
            except UserError as error:
                console.warn(f"sample {sample} gets no strip. {error}")
        if count > _MAX_STRIPS_WRITTEN:
            console.say(f"The first {_MAX_STRIPS_WRITTEN} of {count} samples get a strip. vidtune.Report draws any.")

    def _no_such_metric(self, metric: str) -> UserError:
        known = [name for name in metric_names(self._ranking.runs) if curves_of(self._ranking.groups, name)]
        return UserError(printable(f"None of these runs has the metric {metric!r}. They have: {', '.join(known)}."))
