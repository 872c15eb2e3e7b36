"""Every config key, with its type, default, help and accepted values.

docs/reference.md is generated from this file by `make reference`, and error messages quote it. A new key is declared
with `setting`, and classified in changes.py if it is fixed for a run or leaves the run's result unchanged.
"""

# `setting` returns a `dataclasses.field`, which the linter cannot see.
# ruff: noqa: RUF009

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from vidtune.config.gpus import GPUS
from vidtune.config.ranges import (
    ABOVE_ZERO,
    BETAS,
    BUCKETS,
    FINITE,
    FP32_RANGE,
    IMAGE_FILE,
    LEVELS,
    MAX_CONTEXT_PARALLEL,
    MAX_FPS,
    MAX_FRAMES,
    MAX_SAMPLES,
    MAX_SIDE,
    MAX_SOURCE_FPS,
    MAX_STEPS,
    NOT_NEGATIVE,
    SHARE,
    SIZE,
    VAST,
    Range,
    between,
)

DTYPES = ("fp32", "bf16", "fp16")
QUANTIZED = ("fp8", "nf4")
SOURCES = ("demo", "folder", "manifest", "webvid", "webdataset")
RANGE_UNITS = ("seconds", "milliseconds", "frames", "ignore")
_DEFAULT_SAMPLE_COUNT = 2


def setting(
    default: Any,
    help: str,
    example: str,
    range: Range | None = None,
    choices: tuple[str, ...] = (),
    limit: int | None = None,
    or_class: bool = False,
) -> Any:
    """Declare a config key as a field of its section.

    Args:
        default: The default value, or an interpolation such as `${model.native.fps}` that takes it from another key.
        help: Full sentences that stand alone. The first says what the key is, and is shown beside a suggestion.
        example: A typical value, as it is written in an override.
        range: The values that the key accepts, if its type allows more. It does not apply to null.
        choices: The only values that the key accepts, besides null if its type allows that.
        limit: The largest size of the key's number, or of each number in it. A numeric key needs one unless its range
            has an upper end.
        or_class: Whether the key accepts a class path, such as `my_module.MyClass`, besides its `choices`.
    """
    metadata = {
        "default": default,
        "help": help,
        "example": example,
        "range": range,
        "choices": choices,
        "limit": limit,
        "or_class": or_class,
    }
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class NativeConfig:
    """How the released model was trained. The defaults of the data, the objective and the precision follow from it."""

    size: list[int] = setting(
        [480, 720],
        "The `[height,width]` at which the released model was trained. It is the default of `data.size`.",
        example="[480,832]",
        range=SIZE,
        limit=MAX_SIDE,
    )
    frames: int = setting(
        49,
        "The number of frames on which the released model was trained. It is the default of `data.frames`.",
        example="81",
        range=ABOVE_ZERO,
        limit=MAX_FRAMES,
    )
    fps: float = setting(
        8.0,
        "The frame rate at which the released model was trained. It is the default of `data.fps`.",
        example="16",
        range=ABOVE_ZERO,
        limit=MAX_FPS,
    )
    dtype: str = setting(
        "bf16",
        "The dtype in which the released model was trained. `precision=auto` computes in it on a GPU.",
        example="fp16",
        choices=DTYPES,
    )
    shift: float = setting(
        1.0,
        "The model's own timestep shift, which is the default of `objective.shift`. The presets use the shift of the "
        "original samplers for Wan and HunyuanVideo, except that Wan VACE has 5. The other families have 1.",
        example="3",
        range=ABOVE_ZERO,
        limit=1_000_000,
    )
    group: str | None = setting(
        None,
        "The named group of parameters that was trained to make the released model, if the rest stayed frozen, such as "
        "VACE's control branch. It is the default of `select.group`.",
        example="branch",
    )


@dataclass
class ModelConfig:
    """The model to fine-tune, and where its weights come from. A `model=` preset sets these keys."""

    adapter: str = setting(
        "",
        "The import path of the model adapter, which is the `vidtune.Adapter` subclass that connects a model family to "
        "vidtune. It has nothing to do with LoRA adapters.",
        example="my_module.MyAdapter",
    )
    path: str | None = setting(
        None,
        "The pretrained pipeline, as a Hugging Face hub id or a folder in diffusers' format. The channels, the widths "
        "and the task are read from it, so any pipeline of the preset's family works. It may also be the folder of the "
        "preset's original release, or a single file such as SVD's.",
        example="owner/name",
    )
    components: dict[str, Any] = setting(
        {},
        "Files or folders that replace components of `model.path`, by the pipeline's names for them: `transformer`, "
        "`transformer_2`, `unet`, `vae`, `text_encoder`, `image_encoder` or `tokenizer`. They may be ComfyUI's files, "
        "those of an original release, or another trainer's checkpoint. A replaced component is never downloaded.",
        example="{vae:wan_2.1_vae.safetensors}",
    )
    revision: str | None = setting(
        None,
        "The hub branch, tag or commit of `model.path`. A run records the commit that it trained on, and its exports "
        "use the same one.",
        example="main",
    )
    weights: str = setting(
        "pretrained",
        "Which weights the model starts with. `pretrained` loads them from `model.path`. `random` builds the full-size "
        "architecture with random weights, to measure speed and memory without downloading any. `miniature` builds a "
        "tiny random pipeline, to try a config on a CPU.",
        example="random",
        choices=("pretrained", "random", "miniature"),
    )
    architecture: str | None = setting(
        None,
        "The name of the bundled full-size architecture that `model.weights=random` builds.",
        example="wan1_3b",
    )
    miniature: str | None = setting(
        None,
        "The name of the bundled tiny architecture that `model.weights=miniature` builds.",
        example="wan_t2v",
    )
    options: dict[str, Any] = setting(
        {},
        "Settings that belong to one model family, which are passed to its adapter's constructor. One example is "
        "`model.options.expert=both` for Wan 2.2.",
        example="{expert:low_noise}",
    )
    loras: list[Any] = setting(
        [],
        "LoRAs to merge into the base model before training, in order, such as a style or a few-step LoRA to build on. "
        "Each entry has a `path`, and may have a `strength` (1 by default), an `alpha` for a LoRA that records none, "
        "and the `component` to merge it into, which by default is the expert that the file names, or else each "
        "denoiser that trains.",
        example="[{path:style.safetensors,strength:0.8}]",
        limit=1_000_000,
    )
    native: NativeConfig = field(default_factory=NativeConfig)


@dataclass
class SelectConfig:
    """Which weights of the denoiser train, and the settings of a LoRA."""

    mode: str = setting(
        "full",
        "Which weights train, as chosen with `select=`. `full` trains the whole denoiser or its `select.group`, "
        "`temporal` the weights through which frames exchange information, `lora` a LoRA, and `regex` the parameters "
        "that match `select.patterns`.",
        example="lora",
        choices=("full", "temporal", "lora", "regex"),
    )
    group: str | None = setting(
        None,
        "The named group of parameters that trains, or that gets the LoRA. Null means `temporal` under "
        "`select=temporal`, and otherwise `model.native.group` unless there are `select.patterns`. For SVD, "
        "`temporal_all` adds the temporal convolutions, frame embeddings and mixers. Wan VACE has `branch`, `base` "
        "and `all`.",
        example="temporal_all",
    )
    patterns: list[Any] = setting(
        [],
        "Regular expressions that choose the parameters to train under `select=regex`, or the LoRA's target modules "
        "under `select=lora`. Each is searched for anywhere in a name, and one that matches nothing is an error. An "
        "entry such as `{pattern:attn1,lr:1e-4,exclude:[bias]}` has its own learning rate and exclusions.",
        example="[attn1,ffn]",
    )
    exclude: list[str] = setting(
        [], "Regular expressions for the names to leave out of any selection.", example="[bias]"
    )
    rank: int | None = setting(
        None, "The rank of the LoRA. Null means 32.", example="64", range=ABOVE_ZERO, limit=16_384
    )
    alpha: float | None = setting(
        None,
        "The LoRA's alpha, which scales its output by alpha / rank. Null means the same as the rank. With "
        "`select.init`, it is the alpha that a LoRA which records none was trained with.",
        example="64",
        range=ABOVE_ZERO,
        limit=1_000_000,
    )
    dropout: float = setting(
        0.0,
        "The LoRA dropout probability. Its masks are drawn for each micro-batch, so they change with "
        "`train.micro_batch` and with the device.",
        example="0.1",
        range=SHARE,
    )
    dora: bool = setting(
        False, "Whether to train a DoRA, which is a LoRA that also learns the magnitude of each weight.", example="true"
    )
    rslora: bool = setting(
        False, "Whether to use rank-stabilised LoRA (rsLoRA), which scales its output by alpha / √rank.", example="true"
    )
    modules: list[Any] = setting(
        [],
        "Regular expressions for the parameters that train in full beside a LoRA. Its entries have the same form as "
        "those of `select.patterns`. Such a run can be exported only with the LoRA merged into the weights.",
        example="[proj_out]",
    )
    init: str | None = setting(
        None,
        "An existing LoRA or DoRA to continue from, as a file or a folder that vidtune or another trainer wrote. It "
        "supplies the target modules, and the rank and alpha of each. For both of Wan 2.2's experts, give the "
        "folder of a pair.",
        example="runs/first/export",
    )


@dataclass
class PrecisionConfig:
    """The dtypes of the denoiser's weights and computation. A `precision=` option sets all three keys."""

    frozen: str = setting(
        "auto",
        "The dtype in which frozen weights are stored. `auto` follows `precision.compute`. `fp8` and `nf4` quantize "
        "the frozen linear layers inside the blocks.",
        example="bf16",
        choices=("auto", *DTYPES, *QUANTIZED),
    )
    trainable: str = setting(
        "fp32",
        "The dtype in which trainable weights are stored. With `bf16`, updates use stochastic rounding. `fp16` is "
        "refused, because loss scaling needs fp32 gradients.",
        example="bf16",
        choices=DTYPES,
    )
    compute: str = setting(
        "auto",
        "The dtype in which the denoiser computes (mixed precision). `auto` follows weights that are set to bf16 or "
        "fp16. Otherwise it is fp32 on a CPU and the model's own dtype on a GPU, with fp16 for a GPU that has no bf16. "
        "`fp16` uses loss scaling.",
        example="bf16",
        choices=("auto", *DTYPES),
    )


@dataclass
class StrategyConfig:
    """How several devices share the work. A `strategy=` option sets the backend, the stage and the offload."""

    backend: str = setting(
        "accelerate",
        "The library that distributes training, as chosen with `strategy=`. `accelerate` is DDP or a single device, "
        "`deepspeed` is ZeRO, and `fsdp` is FSDP2. `auto` lets the planner pick the fastest settings that fit.",
        example="fsdp",
        choices=("accelerate", "deepspeed", "fsdp", "auto"),
    )
    processes: int | None = setting(
        None,
        "The number of training processes that vidtune starts on this node. Null means one for each GPU, or 1 without "
        "any. Leave it unset under torchrun or another launcher.",
        example="2",
        range=ABOVE_ZERO,
        limit=256,
    )
    context_parallel: int = setting(
        1,
        "The number of ranks over which context parallelism, or sequence parallelism, splits each clip's tokens. It "
        "must divide the number of processes, and 1 turns it off.",
        example="2",
        range=between(1, MAX_CONTEXT_PARALLEL),
    )
    stage: int | None = setting(
        None,
        "The DeepSpeed ZeRO stage, which `strategy=zero1`, `zero2` and `zero3` set. Stage 1 shards the optimizer "
        "state, 2 also the gradients, and 3 also the weights.",
        example="2",
    )
    offload: bool = setting(
        False,
        "Whether to use CPU offload for what ZeRO or FSDP shards, and run the optimizer step on the CPU. "
        "`strategy=zero2_offload`, `zero3_offload` and `fsdp_offload` set it.",
        example="true",
    )
    nvme_path: str | None = setting(
        None,
        "A folder to which `strategy=zero3_offload` offloads, instead of to CPU memory. It needs libaio and a C++ "
        "compiler.",
        example="/nvme/offload",
    )
    deepspeed: dict[str, Any] = setting(
        {},
        "Entries to add to DeepSpeed's JSON config, as in "
        "`strategy.deepspeed.zero_optimization.reduce_bucket_size=100000000`. An entry is refused if another vidtune "
        "key already decides it, or if DeepSpeed would ignore it.",
        example="{wall_clock_breakdown:true}",
    )
    shards: int | None = setting(
        None,
        "The number of ranks over which FSDP shards one copy of the model. Null means the ranks of one node (hybrid "
        "sharding). Raise it if a copy does not fit on one node.",
        example="16",
        range=ABOVE_ZERO,
        limit=100_000,
    )


@dataclass
class DataConfig:
    """Where the clips are, how they are cut and resized, and where their encodings are cached."""

    source: str = setting(
        "demo",
        "The layout of the dataset, as chosen with `data=`. `demo` is generated, `folder` is videos beside caption "
        "files, `manifest` is a table of clips, `webvid` is a local copy of WebVid, and `webdataset` is tar shards.",
        example="folder",
        choices=SOURCES,
    )
    path: str | None = setting(
        None,
        "The location of the dataset: its folder, its manifest or its tar shards. For `data=webvid`, null means "
        "`$WEBVID_ROOT`, or else `./data/webvid`.",
        example="clips",
    )
    root: str | None = setting(
        None,
        "The folder from which the paths in a manifest start. Null means the manifest's own folder. Absolute paths "
        "that were written on another machine are looked for here too.",
        example="videos",
    )
    path_column: str | None = setting(
        None,
        "The manifest column that holds the paths of the videos. With null, vidtune looks for the usual names.",
        example="video",
    )
    caption_column: str | None = setting(
        None,
        "The manifest column that holds the captions, or their field in each clip's `.json` file. With null, vidtune "
        "looks for the usual names.",
        example="prompt",
    )
    inputs: dict[str, Any] = setting(
        {},
        "Where each named input is, such as `control`, `mask`, `reference`, `last_frame` or `loss_mask`, if it is not "
        "under that name: a manifest column, a folder beside the clips, the ending of a file's name, or the path of a "
        "folder. `data.inputs.NAME=null` trains without that input.",
        example="{control:depth}",
    )
    range_unit: str | None = setting(
        None,
        "What the ranges in a manifest count. With null, their columns' names and values must tell. `ignore` trains "
        "on whole files.",
        example="frames",
        choices=RANGE_UNITS,
    )
    caption_suffix: str | None = setting(
        None, "The extension of caption files. Null means `.txt` or `.caption`.", example=".cap"
    )
    encoding: str | None = setting(
        None,
        "The code page of captions and manifests that are not in UTF-8 and have no byte-order mark. With null, such a "
        "file stops the job.",
        example="shift_jis",
    )
    conventions: bool = setting(
        True,
        "Whether to follow what a dataset says about itself: time ranges, crops, splits, repeats, lists of captions, "
        "`[trigger]` and side files such as masks. If false, every listed file trains whole and equally often.",
        example="false",
    )
    trigger: str | None = setting(
        None,
        "A trigger word to put in place of `[trigger]`, or else before each caption that does not start with it.",
        example="ohwx",
    )
    source_fps: float | None = setting(
        None,
        "The frame rate of clips that are stored as folders of images. Null means `data.fps`, so every image is used.",
        example="24",
        range=ABOVE_ZERO,
        limit=MAX_SOURCE_FPS,
    )
    mix: list[Any] | None = setting(
        None,
        "Several datasets to train on together, in place of `data.path`. Each entry has a `path`, and a `weight` that "
        "sets its share of the samples. It can also set `source`, `root`, `path_column`, `caption_column`, "
        "`inputs`, `range_unit`, `caption_suffix`, `encoding`, `trigger` and `source_fps`, and a `size` and `frames` "
        "of its own. With `prior:true` it is a regularization set for prior preservation, whose target is the base "
        "model's own prediction. Tar shards mix only with other tar shards.",
        example="[{path:cats,weight:3},{path:dogs}]",
        limit=VAST,
    )
    size: list[int] = setting(
        "${model.native.size}",
        "The training resolution, as `[height,width]`. Clips go into aspect ratio buckets that share this area.",
        example="[480,832]",
        range=SIZE,
        limit=MAX_SIDE,
    )
    frames: int = setting(
        "${model.native.frames}",
        "The number of frames in the longest bucket. Shorter clips get ¾, ½, ¼ or ⅛ of it, and still images get one "
        "frame if the model allows that.",
        example="49",
        range=ABOVE_ZERO,
        limit=MAX_FRAMES,
    )
    fps: float | None = setting(
        "${model.native.fps}",
        "The frame rate to which clips are resampled, by timestamp. Null keeps each clip's own frame rate.",
        example="16",
        range=ABOVE_ZERO,
        limit=MAX_FPS,
    )
    buckets: Any = setting(
        None,
        "Your own buckets, as rows of `[height,width]` or `[frames,height,width]`, or as a table of aspect ratios such "
        "as `{0.57:[720.0,1260.0]}`. Values that the model cannot take are rounded, with a notice. With null, the "
        "buckets follow from `data.size` and `data.frames`.",
        example="[[480,832],[832,480]]",
        range=BUCKETS,
        limit=MAX_SIDE,
    )
    variants: int = setting(
        4,
        "The number of windows that are cut from a long video, spread evenly over it. It is also the number of times "
        "that random conditioning, such as an inpainting mask, is drawn for each clip.",
        example="1",
        range=ABOVE_ZERO,
        limit=1000,
    )
    holdout: float = setting(
        0.05,
        "The share of the videos that are held out for validation and never train. With 0, every video trains.",
        example="0.1",
        range=SHARE,
    )
    holdout_group: str | None = setting(
        None,
        "A regular expression that keeps related clips on one side of the validation split. Clips whose paths give the "
        "same match are all held out or all trained on. With null, each video's content decides.",
        example="'([^/]+)-Scene-'",
    )
    holdout_path: str | None = setting(
        None,
        "A separate validation dataset, which is read in the same way as `data.path`. All of `data.path` then trains.",
        example="held-out",
    )
    max_skipped: float = setting(
        0.5,
        "The largest share of the clips that may be skipped as unusable before the run stops. Rows whose videos were "
        "never downloaded do not count.",
        example="0.8",
        range=between(0, 1),
    )
    cache: bool = setting(
        True,
        "Whether to precompute the latents and text embeddings before training, and cache them on disk. If false, "
        "clips are encoded during training and the encoders stay in memory. Tar shards never use the cache.",
        example="false",
    )
    cache_dir: str | None = setting(
        None,
        "The folder of the cache of latents and text embeddings, which several jobs can share. Null means "
        "`$VIDTUNE_CACHE`, or else `vidtune` in `$XDG_CACHE_HOME` or `~/.cache`.",
        example="/scratch/cache",
    )
    shuffle_buffer: int = setting(
        256,
        "The number of samples from streamed tar shards that are held for shuffling, over all ranks.",
        example="1024",
        range=ABOVE_ZERO,
        limit=10_000_000,
    )
    retries: int = setting(
        5,
        "The number of failures in a row that the download of a tar shard survives. It continues from the same byte.",
        example="10",
        range=NOT_NEGATIVE,
        limit=VAST,
    )
    shards_out: str | None = setting(
        None,
        "The folder to which `vidtune cache` writes the dataset as pre-encoded tar shards. Train on them with "
        "`data=webdataset`.",
        example="encoded",
    )
    machine: int = setting(
        0,
        "Which share of the shards in `data.shards_out` this machine writes, counted from 0 and below `data.machines`.",
        example="1",
        range=NOT_NEGATIVE,
        limit=1_000_000,
    )
    machines: int = setting(
        1,
        "The number of machines that share the work of writing `data.shards_out`.",
        example="4",
        range=ABOVE_ZERO,
        limit=1_000_000,
    )
    sheet: str = setting(
        "outputs/contact-sheet.png",
        "The image file in which `vidtune data` draws its contact sheet of the clips.",
        example="sheet.png",
        range=IMAGE_FILE,
    )
    inspect_limit: int | None = setting(
        10_000,
        "The largest number of clips that `vidtune data` reads from each dataset. Null reads them all.",
        example="500",
        range=ABOVE_ZERO,
        limit=VAST,
    )


@dataclass
class ObjectiveConfig:
    """How timesteps are sampled and weighted. A timestep is expressed as a noise level, from 0 (clean) to 1 (noise)."""

    distribution: str | None = setting(
        None,
        "The distribution from which timesteps (noise levels) are sampled. Null means the family's own, which is "
        "`logit_normal` for SVD, EasyAnimate V3 and LTX-Video, and `uniform` for the others. A class path names a "
        "subclass of `vidtune.NoiseSampler`.",
        example="logit_normal",
        choices=("uniform", "logit_normal"),
        or_class=True,
    )
    options: dict[str, Any] = setting(
        {},
        "The arguments of the constructor of the class that `objective.distribution` names.",
        example="{alpha:2}",
    )
    mean: float | None = setting(
        None,
        "The mean of the noise level's logit under `objective.distribution=logit_normal`. Null means 0, or 0.7 for "
        "SVD, whose logit is ln σ.",
        example="0.5",
        range=FINITE,
        limit=1000,
    )
    std: float | None = setting(
        None,
        "The standard deviation of the noise level's logit under `objective.distribution=logit_normal`. Null means 1, "
        "or 1.6 for SVD, whose logit is ln σ.",
        example="1.2",
        range=ABOVE_ZERO,
        limit=1000,
    )
    shift: float = setting(
        "${model.native.shift}",
        "The timestep shift (flow shift) s, which maps a noise level u to s·u / (1 + (s−1)·u). A shift above 1 favours "
        "high noise. LTX-Video multiplies it by a factor that grows with the clip's size.",
        example="5",
        range=ABOVE_ZERO,
        limit=1_000_000,
    )
    weighting: str = setting(
        "none",
        "How the loss is weighted by noise level. `bell` favours the middle levels, and `min_snr` is Min-SNR weighting "
        "with γ = 5. Both are scaled to a mean of 1.",
        example="min_snr",
        choices=("none", "bell", "min_snr"),
    )


@dataclass
class LossConfig:
    """The loss that training minimizes. The held-out loss is always the family's own, so that runs can be compared."""

    name: str = setting(
        "default",
        "The training loss. `default` is the family's own, which for most is the mean squared error. `huber` grows "
        "only linearly for large errors. A class path names a subclass of `vidtune.Loss`.",
        example="huber",
        choices=("default", "huber"),
        or_class=True,
    )
    options: dict[str, Any] = setting(
        {},
        "The arguments of the loss's constructor. `huber` takes `delta`, the error at which it turns linear, which is "
        "1 by default.",
        example="{delta:0.5}",
    )
    mask_floor: float = setting(
        0.0,
        "The weight of the black area of a clip's `loss_mask`, where white has weight 1. With 1, training ignores the "
        "masks.",
        example="0.1",
        range=between(0, 1),
    )
    prior_weight: float = setting(
        1.0,
        "The factor on the loss of the regularization clips, which are those of the entries of `data.mix` with "
        "`prior:true`.",
        example="2",
        range=ABOVE_ZERO,
        limit=1_000_000,
    )


@dataclass
class TrainConfig:
    """The length of the run, the batch size, the seed and the randomness of the conditioning."""

    steps: int = setting(
        1000,
        "The number of optimizer steps in the run. If `train.epochs` is set, this follows from it.",
        example="2000",
        range=ABOVE_ZERO,
        limit=MAX_STEPS,
    )
    epochs: float | None = setting(
        None,
        "The length of the run in epochs, in place of `train.steps`. An epoch has each training clip as often as its "
        "repeats say. With `data.mix`, it is one pass over the first dataset.",
        example="20",
        range=ABOVE_ZERO,
        limit=MAX_STEPS,
    )
    epoch_size: int | None = setting(
        None,
        "The number of clips in an epoch, by which `train.epochs` is turned into steps. With null, the run's first "
        "job counts them and stores the number. Tar shards cannot be counted, so they need it.",
        example="50000",
        range=ABOVE_ZERO,
        limit=VAST,
    )
    batch_size: int = setting(
        8,
        "The global batch size, which is the number of clips in one optimizer step over all devices. Gradient "
        "accumulation makes up whatever the devices do not take in one pass. It need not be a multiple of the number "
        "of devices.",
        example="16",
        range=ABOVE_ZERO,
        limit=65_536,
    )
    micro_batch: int = setting(
        1,
        "The per-device batch size, which is the largest number of clips that one device takes in a forward pass. The "
        "number of gradient accumulation steps follows from it and `train.batch_size`.",
        example="2",
        range=ABOVE_ZERO,
        limit=65_536,
    )
    seed: int = setting(
        0,
        "The random seed of training. It decides the order of the clips, their windows, the noise, the noise levels, "
        "dropout and the initial weights of a LoRA.",
        example="42",
        limit=2**64,
    )
    switch_expert_every: int = setting(
        1,
        "With `model.options.expert=both`, the number of steps in a row that train one expert before the other may "
        "have its turn. Raise it to make the transfers of `memory.offload_idle_expert` rarer.",
        example="10",
        range=ABOVE_ZERO,
        limit=MAX_STEPS,
    )
    condition_dropout: float | None = setting(
        None,
        "Caption dropout: the share of samples that train the unconditional branch of classifier-free guidance. For "
        "SVD it drops the image. Null means the family's own share, which is 0 for HunyuanVideo and 0.1 for the "
        "other built-in ones.",
        example="0.05",
        range=SHARE,
    )
    condition_noise: float | None = setting(
        None,
        "The standard deviation of the pixel noise that is added to a conditioning image (noise augmentation). With "
        "null it is drawn from exp(N(−3, 0.5²)), and 0 turns it off. Wan adds no such noise.",
        example="0.02",
        range=NOT_NEGATIVE,
        limit=1000,
    )


@dataclass
class OptimConfig:
    """The optimizer and its hyperparameters, the learning rate schedule and gradient clipping."""

    name: str = setting(
        "adamw",
        "The optimizer. Beside the built-in ones, it takes the import path of any `torch.optim.Optimizer` subclass, "
        "such as `torch.optim.NAdam`.",
        example="prodigy",
        choices=("adamw", "prodigy", "muon", "adafactor", "came", "schedule_free"),
        or_class=True,
    )
    options: dict[str, Any] = setting(
        {},
        "More arguments for the optimizer's constructor, such as `optim.options.d_coef=2` for Prodigy. The learning "
        "rate, the betas, epsilon and the weight decay have keys of their own.",
        example="{d_coef:2}",
    )
    groups: dict[str, Any] = setting(
        {},
        "Groups of parameters that have their own `lr`, `lr_scale` or `weight_decay`, by a name of your choice. A "
        "group takes the parameters that its `pattern` matches and its `exclude` does not. The pattern defaults to the "
        "group's name, so `optim.groups.lora_B.lr_scale=4` is LoRA+. A parameter joins the first group that matches.",
        example="{lora_B:{lr_scale:4}}",
    )
    lr: float = setting(
        1e-5,
        "The peak learning rate. `select=lora` raises the default to 1e-4, and `optim.name=prodigy` to 1.",
        example="2e-4",
        range=ABOVE_ZERO,
        limit=FP32_RANGE,
    )
    schedule: str = setting(
        "constant",
        "The learning rate schedule that follows the warm-up. `cosine` and `linear` decay towards 0 at the last step. "
        "It also takes the import path of any `torch.optim.lr_scheduler.LRScheduler` subclass.",
        example="cosine",
        choices=("constant", "cosine", "linear"),
        or_class=True,
    )
    schedule_options: dict[str, Any] = setting(
        {},
        "The arguments for the constructor of the class that `optim.schedule` names.",
        example="{step_size:500,gamma:0.5}",
    )
    warmup_steps: int | None = setting(
        None,
        "The number of steps over which the learning rate warms up linearly. Null means a tenth of `train.steps`, and "
        "at most 100.",
        example="200",
        range=NOT_NEGATIVE,
        limit=MAX_STEPS,
    )
    weight_decay: float = setting(
        0.01,
        "The optimizer's weight decay. It is not applied to one-dimensional parameters, such as biases and the gains "
        "of norms.",
        example="1e-4",
        range=NOT_NEGATIVE,
        limit=1_000_000,
    )
    betas: list[float] = setting(
        [0.9, 0.999],
        "The optimizer's `[beta1,beta2]`, which are the decay rates of its first and second moments.",
        example="[0.9,0.95]",
        range=BETAS,
    )
    eps: float = setting(
        1e-8,
        "The optimizer's epsilon, which is added to the denominator of each update.",
        example="1e-10",
        range=ABOVE_ZERO,
        limit=1_000_000,
    )
    max_grad_norm: float = setting(
        1.0,
        "The global norm at which gradients are clipped. With 0 there is no gradient clipping.",
        example="0.5",
        range=NOT_NEGATIVE,
        limit=VAST,
    )


@dataclass
class MemoryConfig:
    """Optimizations that trade time for GPU memory. All are exact, except 8-bit optimizer state and VAE tiling."""

    checkpointing: str = setting(
        "auto",
        "Gradient checkpointing, which recomputes activations in the backward pass. `all` recomputes whole blocks and "
        "uses the least memory. `attention` keeps the output of self-attention. `matmuls` also keeps the outputs of "
        "linear layers and convolutions. `none` turns it off and is the fastest. `auto` means `attention`, or less "
        "recomputation if memory is spare. `strategy=auto` may also choose `all`.",
        example="all",
        choices=("auto", "all", "attention", "matmuls", "none"),
    )
    checkpoint_blocks: int | None = setting(
        None,
        "The number of blocks, counted from the first, that use gradient checkpointing. Null means all of them.",
        example="20",
        range=ABOVE_ZERO,
        limit=10_000,
    )
    offload_activations: bool = setting(
        False,
        "CPU offload of activations: the tensors that checkpointed blocks keep wait in pinned host memory until the "
        "backward pass. The copies run one block ahead and overlap with computation.",
        example="true",
    )
    stream_frozen: bool = setting(
        False,
        "Block swap: the blocks' frozen weights stay in pinned host memory, and only two blocks are on the GPU at a "
        "time. It suits LoRA training, works with quantized weights, and cannot be combined with ZeRO or FSDP.",
        example="true",
    )
    offload_idle_expert: bool = setting(
        False,
        "With `model.options.expert=both`, whether the frozen weights of the expert that is not in use wait in pinned "
        "host memory. It works with quantized weights and with block swap, and cannot be combined with ZeRO or FSDP.",
        example="true",
    )
    chunks: int = setting(
        1,
        "Feed-forward chunking: the number of chunks of the token sequence on which feed-forward layers and norms run "
        "in turn. A value above 1 costs one extra forward pass through those layers.",
        example="4",
        range=ABOVE_ZERO,
        limit=10_000,
    )
    optimizer: str = setting(
        "adamw",
        "How AdamW's state is stored. `adamw` keeps it on the GPU. `paged` keeps it in pinned host memory, and copies "
        "it over one tensor at a time. `8bit` is 8-bit Adam from bitsandbytes, and needs the `8bit` extra. "
        "`paged_8bit` does both. Only `adamw` works under ZeRO and FSDP, or with another `optim.name`.",
        example="8bit",
        choices=("adamw", "paged", "8bit", "paged_8bit"),
    )
    step_in_backward: bool = setting(
        False,
        "Whether to fuse the optimizer step into the backward pass, so that the gradients are never all in memory "
        "together. That rules out gradient accumulation and gradient clipping, so it needs `train.batch_size=1`, "
        "`optim.max_grad_norm=0` and one device.",
        example="true",
    )
    text_encoder: str = setting(
        "device",
        "Where the text encoder runs while captions are encoded. `device` is the GPU. `stream` is CPU offload, which "
        "moves it to the GPU one layer at a time. `host` runs it on the CPU.",
        example="stream",
        choices=("device", "stream", "host"),
    )
    vae: str = setting(
        "device",
        "How the VAE runs. `device` gives it whole frames on the GPU. `tiled` is VAE tiling, which changes the latents "
        "a little near the seams, so they get their own cache entries. `host` runs it on the CPU, which is exact and "
        "slow.",
        example="tiled",
        choices=("device", "tiled", "host"),
    )
    plan: bool = setting(
        True,
        "Whether training first estimates its memory and time, and warns if the job does not fit. Without that plan, "
        "it neither spends spare memory nor chooses to compile, and MFU (`utilisation`) is not logged.",
        example="false",
    )


@dataclass
class SpeedConfig:
    """The attention kernel, compilation, token routing and profiling."""

    attention: str = setting(
        "auto",
        "The attention kernel. `auto` times the available kernels on the job's largest attention shape, and takes the "
        "fastest. `flash`, `cudnn`, `efficient` and `math` are PyTorch's SDPA backends, and `sdpa` lets PyTorch pick "
        "one. `xformers` and `flash_attn` (FlashAttention 3 or 2) need those packages.",
        example="sdpa",
        choices=("auto", "sdpa", "flash", "cudnn", "efficient", "math", "xformers", "flash_attn"),
    )
    compile: bool | None = setting(
        None,
        "Whether to apply `torch.compile` to each block, which needs a C++ compiler. Null means yes if the run is "
        "long enough to repay it. A resumed run keeps that choice.",
        example="true",
    )
    shortcuts: str = setting(
        "manual",
        "How token routing, a shortcut that changes what is learned, is set. `manual` takes the keys below, which are "
        "off by default. `auto` compares the routed gradient with the exact one on a few of your clips, and routes "
        "tokens at the noise levels where that saves more time than its error costs.",
        example="auto",
        choices=("manual", "auto"),
    )
    token_routing: float | None = setting(
        None,
        "Token routing: the share of the video's tokens that skips the blocks in a step, and is left out of its loss. "
        "Null means none, unless `speed.shortcuts=auto` chooses a share. That tries only this one if it is set, and "
        "none if it is 0.",
        example="0.5",
        range=SHARE,
    )
    token_routing_levels: list[float] = setting(
        [0.0, 1.0],
        "The range of noise levels, from 0 (clean) to 1 (pure noise), in which steps route tokens.",
        example="[0.5,1]",
        range=LEVELS,
    )
    token_routing_until: float = setting(
        0.9,
        "The share of the run's steps after which no tokens are routed, so that training ends on whole clips.",
        example="0.8",
        range=Range("above 0 and at most 1", lambda value: 0 < value <= 1),
    )
    profile_step: int | None = setting(
        None,
        "The step to record with the torch profiler. The trace goes to `profile.json.gz` in the run folder, and opens "
        "in Perfetto.",
        example="10",
        range=ABOVE_ZERO,
        limit=MAX_STEPS,
    )


@dataclass
class HardwareConfig:
    """The machine to plan for. By default it is the current one."""

    gpus: int | None = setting(
        None,
        "The number of GPUs to plan for, with up to 8 on each node. With 0, the plan is for a CPU.",
        example="8",
        range=NOT_NEGATIVE,
        limit=100_000,
    )
    gpu: str | None = setting(
        None,
        "The type of GPU to plan for, which gives its memory, its speed and whether it has bf16. `a100` is the 80 GB "
        "model. MFU is logged only on these types.",
        example="h100",
        choices=tuple(GPUS),
    )
    gpu_gib: float | None = setting(
        None,
        "The memory (VRAM) of each GPU, in GiB. In training it is a real limit: PyTorch may allocate only that much, "
        "less the allowance for the CUDA context.",
        example="24",
        range=ABOVE_ZERO,
        limit=1_000_000,
    )
    host_gib: float | None = setting(
        None,
        "The host memory (CPU RAM) of each node, in GiB. Training warns if the plan exceeds it, and does not enforce "
        "it. If you describe the GPUs and leave this null, the plan assumes no limit.",
        example="256",
        range=ABOVE_ZERO,
        limit=VAST,
    )


@dataclass
class CheckpointConfig:
    """When checkpoints are saved, and which of them are kept."""

    every_steps: int = setting(
        500,
        "The number of steps between checkpoints, or 0 for no such interval. The last step is always saved.",
        example="250",
        range=NOT_NEGATIVE,
        limit=VAST,
    )
    every_minutes: float = setting(
        30.0,
        "The number of minutes since the last checkpoint after which another is saved, or 0 for no such interval.",
        example="60",
        range=NOT_NEGATIVE,
        limit=VAST,
    )
    keep_last: int = setting(
        2, "The number of newest checkpoints that are kept.", example="5", range=ABOVE_ZERO, limit=VAST
    )
    keep_best: bool = setting(
        True, "Whether to also save and keep the checkpoint with the lowest held-out loss.", example="false"
    )
    keep_lora: str | None = setting(
        None,
        "The format of a LoRA file that is written to `loras/` in the run folder at every save, and is never deleted. "
        "Null writes none.",
        example="comfyui",
        choices=("diffusers", "comfyui"),
    )
    background_gib: float = setting(
        4.0,
        "The size in GiB up to which a checkpoint is copied to host memory and written in the background. Training "
        "waits while a larger one is written.",
        example="16",
        range=NOT_NEGATIVE,
        limit=VAST,
    )


@dataclass
class GuardsConfig:
    """Checks on the health of a run: NaN or infinite values, divergence and stalled weights."""

    max_skipped_steps: int = setting(
        5,
        "The number of skipped steps in a row that stops the run. A step is skipped if its loss or gradient is NaN or "
        "infinite.",
        example="10",
        range=ABOVE_ZERO,
        limit=VAST,
    )
    divergence: float | None = setting(
        3.0,
        "The factor by which the median loss of the last 20 steps may exceed its lowest value before vidtune warns of "
        "divergence. Null turns the warning off.",
        example="5",
        range=Range("above 1", lambda value: 1 < value < math.inf),
        limit=VAST,
    )
    update_every_steps: int = setting(
        25,
        "The number of steps between checks that the weights still change, or 0 for no checks.",
        example="100",
        range=NOT_NEGATIVE,
        limit=VAST,
    )


@dataclass
class EmaConfig:
    """The exponential moving average (EMA) of the trainable weights."""

    decay: float | None = setting(
        None,
        "The decay of an exponential moving average (EMA) of the trainable weights. Validation and exports then use "
        "the average. With null there is no EMA.",
        example="0.999",
        range=Range("between 0 and 1", lambda value: 0 < value < 1),
    )


@dataclass
class ValidationConfig:
    """The held-out loss and the sample videos that show whether a run is learning."""

    enabled: bool = setting(
        True,
        "Whether to compute the held-out loss and generate sample videos. The held-out clips do not train either way.",
        example="false",
    )
    every_steps: int | None = setting(
        100,
        "The number of steps between measurements of the held-out loss (validation loss). It is also measured at the "
        "start and at the end, and with null only then.",
        example="50",
        range=ABOVE_ZERO,
        limit=VAST,
    )
    clips: int = setting(
        32,
        "The largest number of held-out clips on which the loss is measured. With 0 there is no held-out loss.",
        example="64",
        range=NOT_NEGATIVE,
        limit=VAST,
    )
    levels: int = setting(
        5,
        "The number of evenly spaced noise levels at which the loss of each held-out clip is measured. A run "
        "that trains two experts measures this many for each.",
        example="9",
        range=between(1, 100),
    )
    sample_every_steps: int | None = setting(
        250,
        "The number of steps between sets of sample videos. They are also generated at the start and at the end, and "
        "with null only then. A run that is shorter than this interval makes none, unless a key such as "
        "`validation.prompts` or `validation.samples` asks for them.",
        example="500",
        range=ABOVE_ZERO,
        limit=VAST,
    )
    samples: int | None = setting(
        None,
        "The number of sample videos in each set, or 0 for none. Null means one for each prompt or image, or two if "
        "you give neither. If there are more samples than prompts, the prompts repeat with new seeds.",
        example="4",
        range=NOT_NEGATIVE,
        limit=MAX_SAMPLES,
    )
    prompts: list[str] = setting(
        [],
        "The prompts of the sample videos. If you give none, vidtune uses the captions of held-out clips, or of "
        "training clips if none are held out.",
        example="['a kite rises','a kite dips']",
    )
    prompts_file: str | None = setting(
        None,
        "A text file with one prompt on each line, or another trainer's JSON, TOML or CSV file of prompts. Its prompts "
        "are added to `validation.prompts`, and their own sizes, seeds and images to `validation.prompt_settings`.",
        example="prompts.txt",
    )
    prompt_settings: list[Any] = setting(
        [],
        "A table for each of `validation.prompts`, with the settings in which it differs from the other keys: "
        "`height`, `width`, `frames`, `seed`, `inference_steps`, `guidance`, `negative_prompt`, `image` and `inputs`, "
        "which is a table such as `{control:pose.mp4}`.",
        example="[{seed:7},{height:832,width:480}]",
    )
    images: list[str] = setting(
        [],
        "The first frames of an image-to-video model's sample videos, as images, or as videos whose first frames are "
        "used. If you give none, vidtune takes them from the dataset.",
        example="[kite.png]",
    )
    inputs: dict[str, Any] = setting(
        {},
        "The named inputs of the sample videos, such as `control`, `mask`, `reference` or `last_frame`. Each name has "
        "one file for all prompts, or a list with one for each. If you give no prompts, images or inputs, vidtune "
        "takes them all from the dataset.",
        example="{control:pose.mp4}",
    )
    trigger: bool | None = setting(
        None,
        "Whether `data.trigger` is put before each prompt that lacks it. With false, it only takes the place of "
        "`[trigger]`. Null means true, except that a run with `data.conventions=false` trains with its prompts as "
        "they are written.",
        example="false",
    )
    negative_prompt: str = setting(
        "", "The negative prompt of the sample videos, which guidance steers away from.", example="blurry"
    )
    inference_steps: int | None = setting(
        None,
        "The number of denoising steps for each sample video. Null means the stock pipeline's default.",
        example="30",
        range=ABOVE_ZERO,
        limit=10_000,
    )
    guidance: float | None = setting(
        None,
        "The classifier-free guidance scale of the sample videos. Null means the stock pipeline's default, and 1 turns "
        "guidance off. For SVD it is the scale of the last frame, and for HunyuanVideo the distilled scale.",
        example="5",
        range=Range("at least 1 (no guidance) and below 1000", lambda value: 1 <= value < 1000),
    )
    seed: int = setting(
        0,
        "The seed of the first sample video. Video n has this seed plus n, at every step.",
        example="42",
        range=Range("from 0 to 2**62", lambda value: 0 <= value <= 2**62),
    )
    size: list[int] | None = setting(
        None,
        "The `[height,width]` of the sample videos. Null means the training size, or the bucket that is nearest to the "
        "shape of a first frame. A larger video can need more memory than training does.",
        example="[480,832]",
        range=SIZE,
        limit=MAX_SIDE,
    )
    frames: int | None = setting(
        None,
        "The number of frames in each sample video. Null means the length of the training clips. A longer video can "
        "need more memory than training does.",
        example="49",
        range=ABOVE_ZERO,
        limit=MAX_FRAMES,
    )
    metrics: list[Any] = setting(
        [],
        "Measures of the sample videos, which are logged with the held-out loss. Each entry is the class path of a "
        "`vidtune.Metric`, or a table of such a `name` and its constructor's `options`.",
        example="[my_method.Sharpness]",
    )

    @property
    def given_count(self) -> int:
        """The number of videos that the user's prompts, images and inputs describe, which is 0 if there are none."""
        return max(map(len, (self.prompts, self.images, *self.inputs.values())))

    @property
    def asks_for_samples(self) -> bool:
        """Whether the user has set a key that describes sample videos, and so is not just getting them by default."""
        content = (self.samples, self.given_count, self.negative_prompt, self.metrics)
        sampling = (self.inference_steps, self.guidance, self.seed, self.size, self.frames)
        return any(content) or any(sampling)

    def sample_count(self, steps: int | None = None) -> int:
        """Return the number of sample videos in each set, for a run of `steps` steps if that is given.

        A run that ends within the first sampling interval makes no videos unless the user asks for them.
        """
        if self.samples is not None:
            return self.samples
        if self.given_count:
            return self.given_count
        is_short = steps is not None and steps < (self.sample_every_steps or 0)
        if is_short and not self.asks_for_samples:
            return 0
        return _DEFAULT_SAMPLE_COUNT


@dataclass
class LoggerConfig:
    """Where metrics and videos go besides the run folder. The keys from `project` on are for `logger=wandb`."""

    name: str = setting(
        "local",
        "The experiment tracker, as chosen with `logger=`. `local` writes only to the run folder, and the others also "
        "send a copy to Weights & Biases or TensorBoard. A class path names a subclass of `vidtune.Logger`.",
        example="wandb",
        choices=("local", "wandb", "tensorboard"),
        or_class=True,
    )
    options: dict[str, Any] = setting(
        {}, "The arguments of the constructor of the class that `logger.name` names.", example="{experiment:kites}"
    )
    project: str | None = setting(
        None, "The wandb project. Null means `$WANDB_PROJECT`, or else `vidtune`.", example="kites"
    )
    entity: str | None = setting(
        None, "The wandb user or team that owns the project. Null means wandb's own default.", example="my-team"
    )
    group: str | None = setting(
        None,
        "The wandb group of the run. Null means `$WANDB_RUN_GROUP`, or else the name of the sweep's folder.",
        example="ablations",
    )
    run_name: str | None = setting(
        None,
        "The name of the run in wandb. Null means `$WANDB_NAME`, or else the name of the run's folder.",
        example="first",
    )
    tags: list[str] = setting([], "The tags of the run in wandb.", example="[lora,kites]")
    mode: str | None = setting(
        None,
        "Whether wandb uploads during the run (`online`), or logs to disk for a later `wandb sync` (`offline`). Null "
        "means `$WANDB_MODE`, or else `online`.",
        example="offline",
        choices=("online", "offline"),
    )


@dataclass
class RunConfig:
    """The run folder, and what happens before and after the training loop."""

    dir: str | None = setting(
        None,
        "The run folder, which receives the checkpoints, metrics, samples and export. If it holds a checkpoint, the "
        "run resumes from there. A folder that another job is using is refused. Null means a new folder under "
        "`outputs/`.",
        example="runs/first",
    )
    export: bool = setting(
        True, "Whether training ends by writing the trained weights to `export/` in the run folder.", example="false"
    )
    rehearse: bool = setting(
        True,
        "Whether to do a dry run before step 1 of everything that could fail later: a step on the largest bucket, "
        "validation, a checkpoint and the export. The trained weights are the same either way.",
        example="false",
    )


@dataclass
class Config:
    """All settings of a job, as `vidtune.compose` returns them. docs/reference.md lists the keys of each section."""

    model: ModelConfig = field(default_factory=ModelConfig)
    select: SelectConfig = field(default_factory=SelectConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    strategy: StrategyConfig = field(default_factory=StrategyConfig)
    data: DataConfig = field(default_factory=DataConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    speed: SpeedConfig = field(default_factory=SpeedConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    guards: GuardsConfig = field(default_factory=GuardsConfig)
    ema: EmaConfig = field(default_factory=EmaConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    run: RunConfig = field(default_factory=RunConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    callbacks: list[Any] = setting(
        [],
        "Your own code, to run at fixed points of training. Each entry is the class path of a `vidtune.Callback`, or a "
        "table of such a `name` and its constructor's `options`.",
        example="[{name:my_method.WeightNorm,options:{every:10}}]",
    )


@dataclass(frozen=True)
class KeySpec:
    """What the schema declares about one key: its dotted name, its type and the arguments of its `setting`."""

    name: str
    type: Any
    default: Any
    help: str
    example: str
    range: Range | None
    choices: tuple[str, ...]
    limit: int | None
    or_class: bool


def _key_specs(section: Any, prefix: str) -> Iterator[KeySpec]:
    for member in dataclasses.fields(section):
        if dataclasses.is_dataclass(member.type):
            yield from _key_specs(member.type, f"{prefix}{member.name}.")
        else:
            yield KeySpec(prefix + member.name, member.type, **member.metadata)


# Every key by its dotted name, in the schema's order.
KEYS = {spec.name: spec for spec in _key_specs(Config, "")}
# The dotted name of everything that holds keys, such as `optim` and `model.native`.
SECTIONS = tuple(dict.fromkeys(name.rpartition(".")[0] for name in KEYS if "." in name))
