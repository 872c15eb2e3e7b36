"""`Logger`, the interface of an experiment tracker."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

from vidtune.checkpoint.own_state import Stateful
from vidtune.config.schema import Config
from vidtune.runs.folder import Run

# The path of each video file, with its caption.
Videos = Sequence[tuple[Path, str]]


class Logger(Stateful, ABC):
    """A connection to an experiment tracker, which `logger.name` names by its class path.

    The constructor's parameters are `logger.options`. A logger exists on the first rank only. The run folder gets every
    metric and video in any case, so an exception in one of the methods below is only warned of.
    """

    def open(self, config: Config, run: Run) -> None:
        """Connect. This comes just before the first thing is logged, so a job that is refused leaves no empty run.

        Args:
            config: The job's config, without the secrets in its URLs.
            run: The run. Keep any files of your own in `run.dir`.
        """

    @abstractmethod
    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Record scalars.

        Args:
            step: Their step. One step may be logged several times, and a resumed run repeats the steps that came after
                its checkpoint.
            values: The finite numbers in one line of metrics.jsonl, by name.
        """

    def videos(self, step: int, videos: Videos) -> None:
        """Record sample videos.

        Args:
            step: The step at which they were sampled.
            videos: The path of each MP4 file, with its prompt.
        """

    def close(self, failed: bool) -> None:
        """Flush everything and disconnect.

        Args:
            failed: Whether the job ends with an error.
        """
