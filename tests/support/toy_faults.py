"""Runs of the toy model, healthy or with a planted fault, for testing the scores of `vidtune evaluate`."""

import random
import shutil

import harness
import vidtune
from vidtune.data.sources.demo import demo_folder
from vidtune.jobs import evaluate, train
from vidtune.launch.evaluating import DEFAULT_CLIPS, DEFAULT_SAMPLES
from vidtune.launch.inference import without_training
from vidtune.runs.claim import start_run
from vidtune.runs.scores import SCORES_FILE, Scores

SWAPPED_CAPTIONS = 4


def train_toy(kind, seed, folder, *overrides):
    """Train the demo with the fault `kind` in `folder`, and return the run. `seed` also picks the faulty clips."""
    place = folder / f"{kind}-{seed}"
    usual = [f"run.dir={place / 'run'}", f"train.seed={seed}", f"validation.seed={100 * seed}"]
    usual += ["run.rehearse=false", "run.export=false", "memory.plan=false", "validation.enabled=false"]
    settings = [*usual, *KINDS[kind](place, random.Random(seed)), *overrides]
    config = vidtune.compose(*{text.partition("=")[0]: text for text in settings}.values())
    with start_run(config) as run:
        train.run(config)
    return run


def score_toy(kind, run, embedder):
    """Score the run's last checkpoint. Samples and clips that have no bearing on its fault are cut down."""
    samples = 1 if kind == "swapped" else DEFAULT_SAMPLES
    clips = 4 if kind in ("collapsed", "forgetful") else DEFAULT_CLIPS
    evaluate.run(without_training(run.config), str(run.dir), [str(run.checkpoints[-1])], embedder, samples, clips)
    return Scores.read(run.dir / SCORES_FILE)


def swapped_clips(run):
    """The names of the clips to which the `swapped` run gave another's caption."""
    captions = (run.dir.parent / "clips").glob("*.txt")
    return {path.stem for path in captions if path.read_text() != _caption_of(path)}


def _caption_of(path):
    return "a {} {} moves {}".format(*path.stem.split("-"))


def _split_demo(place, chance, training):
    """Copy `training` of the demo's clips and 12 others into two folders, and return the overrides that name them."""
    clips = sorted(demo_folder(vidtune.compose().data).glob("*.mp4"))
    chance.shuffle(clips)
    for name, chosen in (("held-out", clips[:12]), ("clips", clips[12 : 12 + training])):
        (place / name).mkdir(parents=True, exist_ok=True)
        for clip in chosen:
            shutil.copy(clip, place / name)
            shutil.copy(clip.with_suffix(".txt"), place / name)
    return ["data=folder", f"data.path={place / 'clips'}", f"data.holdout_path={place / 'held-out'}"]


def _overfitted(place, chance):
    return [*_split_demo(place, chance, training=2), "train.batch_size=2"]


def _swapped(place, chance):
    overrides = _split_demo(place, chance, training=36)
    captions = chance.sample(sorted((place / "clips").glob("*.txt")), SWAPPED_CAPTIONS)
    for path, other in zip(captions, reversed(captions), strict=True):
        path.write_text(_caption_of(other))
    # The base model judges the captions, so the run has only to draw each clip once.
    return [*overrides, "train.steps=5"]


def _forgetful(place, chance):
    """Train on drifting patches of color, which have nothing in common with the shapes that the toy knows."""
    for number in range(20):
        path = place / ("held-out" if number < 8 else "clips") / f"{number}.mp4"
        harness.write_clip(path, "moves", size=(64, 64), seed=chance.getrandbits(32))
    folders = [f"data.path={place / 'clips'}", f"data.holdout_path={place / 'held-out'}"]
    return ["data=folder", *folders, "train.steps=100", "train.batch_size=2"]


KINDS = {
    "healthy": lambda place, chance: [],
    "overfitted": _overfitted,
    "collapsed": lambda place, chance: ["optim.lr=0.3", "train.steps=20", "train.batch_size=2"],
    "forgetful": _forgetful,
    "swapped": _swapped,
}
