"""`vidtune evaluate`: scores a run's checkpoints beside its base model, and writes scores.json.

It runs in one process. The encoders, the denoiser, the VAE's decoder and the embedding model take turns on the GPU.
The file is written after each model, so a job that is stopped loses the work on only one.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from vidtune.checkpoint.format import Checkpoint, DamagedCheckpoint, open_checkpoint
from vidtune.checkpoint.resume import open_verified_base
from vidtune.config.prompt_inputs import InputFiles
from vidtune.config.schema import Config
from vidtune.data import video
from vidtune.data.cache import stable_hash
from vidtune.denoiser.selection import Selection
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.evaluation.clip_stats import measure_real_clips
from vidtune.evaluation.input_videos import inputs_video
from vidtune.evaluation.pipeline import Latents
from vidtune.evaluation.requests import SampleRequest, describe_sizes
from vidtune.evaluation.sampler import NOT_FINITE, describe_failure
from vidtune.evaluation.scoring.embedder import Embedder
from vidtune.evaluation.scoring.inputs import Inputs, Options, condition_name
from vidtune.evaluation.scoring.losses import LossProbe
from vidtune.evaluation.scoring.similarity import Similarities
from vidtune.jobs.inference import divide_work
from vidtune.models.adapter import Adapter
from vidtune.runs.collapse import Collapse, VideoStats, check_videos
from vidtune.runs.folder import step_name
from vidtune.runs.scores import DEFAULT_EMBEDDER, SCORES_FILE, VIDEOS_FOLDER, ModelScores, ScoredSample, Scores
from vidtune.training.dataset import TrainingDataset
from vidtune.utils import console
from vidtune.utils.console import activity
from vidtune.utils.files import atomic
from vidtune.utils.host_memory import free_memory

# Part of the key of stored scores. Raise it when a change to the code alters what is measured.
_METHOD_VERSION = 1
_MEMORY_ADVICE = "If memory ran out, lower validation.size or validation.frames, or see `vidtune evaluate --help`."
_CPU = torch.device("cpu")


def run(
    config: Config,
    run_dir: str,
    checkpoints: Sequence[str],
    embedder: str,
    samples: int,
    clips: int,
    prompts: Sequence[str] = (),
    images: Sequence[str] = (),
    trained_kernel: str | None = None,
    inputs: Mapping[str, list[InputFiles]] | None = None,
) -> None:
    """Score the base model and those of the checkpoints that scores.json lacks.

    Args:
        config: The run's config.
        run_dir: The run folder.
        checkpoints: The folders of the checkpoints to score.
        embedder: The folder or the hub name of the image model that gives the embeddings.
        samples: The number of videos of each kind that each model samples.
        clips: The largest number of training clips to use.
        prompts: Prompts that are unrelated to the data, in place of the built-in ones.
        images: First frames that are unrelated to the data.
        trained_kernel: The attention kernel that the run named, which `speed.attention=auto` keeps if it runs here.
        inputs: Named inputs that are unrelated to the data, with a list of files for each name.
    """
    folder = Path(run_dir)
    previous = Scores.read(folder / SCORES_FILE) if (folder / SCORES_FILE).exists() else None
    saved = _open_checkpoints(checkpoints)
    adapter = open_verified_base(config, saved[-1])
    adapter.parts.say_notes()
    job = ScoringJob(config, folder, adapter, embedder, Options(samples, clips, prompts, images, inputs or {}))

    scores = job.stored_scores(previous)
    done = {(model.step, model.checksum) for model in scores.models} if scores else set()
    due = [checkpoint for checkpoint in saved if (checkpoint.step, _checksum(checkpoint)) not in done]
    if len(due) < len(saved):
        console.say(f"Already scored: {len(saved) - len(due)} of {len(saved)} checkpoints")
    if scores and not due:
        job.save(scores, previous)
        return

    fresh = job.prepare(trained_kernel)
    if scores:
        fresh.models = scores.models
    to_score: list[Checkpoint | None] = [*due] if scores else [None, *due]
    for checkpoint in to_score:
        model = job.score(checkpoint, fresh)
        others = [other for other in fresh.models if other.step != model.step]
        fresh.models = sorted([*others, model], key=lambda scored: scored.step)
        job.save(fresh, previous)
        previous = None


def _open_checkpoints(folders: Sequence[str]) -> list[Checkpoint]:
    """Open the checkpoints, which keeps a job that is still training from deleting them, and skip the damaged ones."""
    opened = []
    for folder in map(Path, folders):
        try:
            checkpoint = open_checkpoint(folder)
            checkpoint.verify(checkpoint.stem_for(None))
            opened.append(checkpoint)
        except UserError as error:
            if folder.exists() and not isinstance(error, DamagedCheckpoint):
                raise
            console.warn(f"{error} It is not scored.")
    if not opened:
        raise UserError("No checkpoint is whole, so there is nothing to score. Copy them again.")
    return opened


def _checksum(checkpoint: Checkpoint) -> str:
    stem = checkpoint.stem_for(None)
    return stable_hash({name: digest for name, digest in checkpoint.sums.items() if name.startswith(stem)})


class ScoringJob:
    """The parts that all models are scored with. The constructor chooses the inputs, and `prepare` encodes them."""

    def __init__(self, config: Config, run_dir: Path, adapter: Adapter, embedder: str, options: Options) -> None:
        self._config = config
        self._run_dir = run_dir
        self._adapter = adapter
        self._dist = DistContext.initialize()
        try:
            self._dataset = dataset = TrainingDataset.open(config, adapter, self._dist)
        except (UserError, OSError) as error:
            raise UserError(f"The run's dataset cannot be read. If it has moved, add data.path=.\n{error}") from error
        self._inputs = Inputs.choose(config, adapter, dataset.sources, dataset.order, options)

        activity.note("loading the embedding model")
        self._embedder_name = Path(embedder).name if Path(embedder).is_dir() else embedder
        self._embedder = Embedder(embedder, max(config.data.size))
        embedder_identity = stable_hash(_METHOD_VERSION, self._embedder.identity(dataset.memo.digest))
        settings: list[Any] = [dataclasses.asdict(config.precision), config.validation.levels, config.data.variants]
        self._key = stable_hash(embedder_identity, self._inputs.identity(), settings)[:12]
        # Videos from other settings have another folder, so that none is overwritten.
        self._folder = run_dir / VIDEOS_FOLDER / self._key
        self._similarities = Similarities(
            self._embedder, dataset.store.cache, embedder_identity, run_dir, self._folder / "clips"
        )

    def stored_scores(self, current: Scores | None) -> Scores | None:
        """Return the scores that an earlier job measured with these settings, if the base model's videos are there."""
        scores = current if current and current.key == self._key else None
        if scores is None and (self._folder / SCORES_FILE).exists():
            scores = Scores.read(self._folder / SCORES_FILE)
        if scores and all((self._run_dir / sample.file).is_file() for sample in scores.base.samples):
            return scores
        return None

    def save(self, scores: Scores, replaced: Scores | None) -> None:
        """Write scores.json. The scores that it held are kept beside their videos, if they had other settings."""
        if replaced and replaced.key != scores.key:
            kept = self._run_dir / VIDEOS_FOLDER / replaced.key / SCORES_FILE
            replaced.write(kept)
            console.say(
                f"The earlier scores were measured on other clips or with other settings, and are now in {kept}"
            )
        scores.write(self._run_dir / SCORES_FILE)

    def prepare(self, trained_kernel: str | None) -> Scores:
        """Encode and embed the clips and the prompts, and return scores that have no models yet."""
        config, adapter, dist, dataset, inputs = self._config, self._adapter, self._dist, self._dataset, self._inputs
        self._sampler, self._loader = divide_work(
            config, adapter, dist, inputs.requests, None, trained_kernel, progress=False
        )
        console.say(
            f"Clips: {len(inputs.held_out)} held out, {len(inputs.training)} of training\n"
            f"Samples: {len(inputs.requests)} of {describe_sizes(inputs.requests)} from each model"
        )
        activity.note("running the encoders")
        self._probe = LossProbe(config, adapter, dist, inputs.held_out, inputs.training, dataset.store, dataset.memo)
        self._sampler.prepare(dataset.store)
        if failures := self._sampler.failures():
            raise UserError(f"{failures[0]} {_MEMORY_ADVICE}")

        activity.note("embedding the clips")
        self._real_clips = measure_real_clips(dataset.sources)
        self._embedder.to(dist.device)
        self._similarities.embed_clips(inputs.held_out, inputs.training, config.data.variants)
        self._embedder.to(_CPU)

        notes = [*inputs.notes, *self._probe.notes]
        if self._embedder_name.rpartition("/")[2] != DEFAULT_EMBEDDER.rpartition("/")[2]:
            notes.append(f"The thresholds of Forgot and Copied were settled with {DEFAULT_EMBEDDER}, and may not suit.")
        unavailable = inputs.unavailable | ({"listens": self._probe.unavailable} if self._probe.unavailable else {})
        expected = self._similarities.expected_nearness()
        return Scores(self._key, self._embedder_name, expected, notes, unavailable, condition=condition_name(adapter))

    @torch.no_grad()
    def score(self, checkpoint: Checkpoint | None, scores: Scores) -> ModelScores:
        """Score a checkpoint, or with None the base model, which has to come first."""
        if checkpoint:
            weights = "ema" if checkpoint.stem_for(None) == "ema" else "raw"
            model = ModelScores(checkpoint.step, weights, _checksum(checkpoint))
        else:
            model = ModelScores(0, "base", "")
        activity.note(f"scoring step {model.step}" if checkpoint else "scoring the base model")
        latents = self._run_denoiser(checkpoint.selection() if checkpoint else Selection([]), model)
        self._store_videos(latents, model)

        self._embedder.to(self._dist.device)
        for sample in model.samples:
            self._similarities.score(sample, scores.base_sample(sample) if checkpoint else None)
        self._embedder.to(_CPU)
        free_memory()
        model.collapse = self._check_for_collapse(model, scores if checkpoint else None)
        return model

    def _run_denoiser(self, selection: Selection, model: ModelScores) -> dict[int, Latents]:
        """Measure the losses into `model`, and return the latents of its samples. The denoiser is freed afterwards."""
        title = f"Step {model.step}" if model.step else "Base model"
        try:
            denoiser = self._loader.load(selection)
        except torch.OutOfMemoryError as error:
            raise UserError(f"{describe_failure('Loading the denoiser', error)} {_MEMORY_ADVICE}") from error
        model.losses, model.rises = self._probe.measure(denoiser, f"{title}: losses", every_clip=not model.step)
        with console.Progress(f"{title}: samples", len(self._inputs.requests)) as progress:
            try:
                return self._sampler.denoise(denoiser, keep_going=False, on_video=progress.advance)
            except UserError as error:
                raise UserError(f"{error} {_MEMORY_ADVICE}") from error

    def _store_videos(self, latents: dict[int, Latents], model: ModelScores) -> None:
        """Decode the samples into the run folder, and list them in `model`. Those that are not finite are left out."""
        for index, pixels in self._sampler.decode(latents.items()):
            request = self._inputs.requests[index]
            record = request.video
            path = self._folder / step_name(model.step) / record.file
            with atomic(path) as temporary:
                video.write(temporary, pixels, record.fps)
            file = str(path.relative_to(self._run_dir))
            sample = ScoredSample(file, self._inputs.kinds[index], record.prompt, record.image, record.seed)
            sample.inputs = self._store_inputs(request)
            model.samples.append(sample)
        for failure in self._sampler.failures():
            if NOT_FINITE not in failure:
                raise UserError(f"{failure} {_MEMORY_ADVICE}")

    def _store_inputs(self, request: SampleRequest) -> str | None:
        """Write the video of a sample's inputs unless it is there, and return its path in the run folder, if any."""
        if not request.clip.inputs:
            return None
        path = self._folder / "inputs" / request.video.file
        if not path.exists():
            with atomic(path) as temporary:
                video.write(temporary, inputs_video(request.clip), request.video.fps)
        return str(path.relative_to(self._run_dir))

    def _check_for_collapse(self, model: ModelScores, scores: Scores | None) -> Collapse:
        """Check the samples of the data's own prompts, if there are any. The base model is given no `scores`."""
        if len(model.samples) < len(self._inputs.requests):
            return Collapse({}, None, finite=False)
        samples = [sample for sample in model.samples if sample.kind != "unrelated"] or model.samples
        videos = [VideoStats.of_file(self._run_dir / sample.file) for sample in samples]
        if scores is None:
            return check_videos(videos, videos, self._real_clips)
        base_samples = map(scores.base_sample, samples)
        before = [VideoStats.of_file(self._run_dir / base.file) if base else None for base in base_samples]
        return check_videos(videos, before, self._real_clips)
