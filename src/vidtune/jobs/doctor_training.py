"""The doctor's checks that train. They go through `TrainingJob`, as `vidtune train` does."""

import contextlib
import dataclasses
import gc
import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from vidtune.config.compose import compose
from vidtune.config.schema import Config
from vidtune.denoiser.build import trainable_parameters
from vidtune.denoiser.precision import DTYPE_NAMES, Precision
from vidtune.distributed.base import Backend, LossScale
from vidtune.distributed.context import DistContext
from vidtune.doctor.checks import CHECKS, Check
from vidtune.doctor.comparison import Outcome, check_reference, compare
from vidtune.doctor.findings import PASSED, SKIPPED, WARNING, Finding
from vidtune.doctor.machine import has_bf16
from vidtune.jobs.train import TrainingJob
from vidtune.memory import offload
from vidtune.models.sources import TOY
from vidtune.runs.claim import start_run
from vidtune.runs.folder import Run
from vidtune.training.callbacks import Callback
from vidtune.utils.files import read_json

_COMMON = (
    *("data.size=[64,64]", "data.frames=9", "data.fps=8", "data.variants=1", "precision=fp32"),
    *("validation.enabled=false", "run.export=false", "run.rehearse=false", "optim.warmup_steps=0"),
)
_MINIATURE = (
    *("model=wan1_3b", "model.weights=miniature", "memory.plan=false", "train.steps=3", "train.micro_batch=2"),
    # A large epsilon keeps Adam from turning rounding errors into whole steps. The low limit makes every step clip.
    *("optim.lr=1e-2", "optim.eps=1e-4", "optim.max_grad_norm=0.01"),
)
# The toy, widened until its tensors outweigh the process itself. The checkpoint must not be staged beside the step.
_WIDE_MODEL = {"num_attention_heads": 8, "attention_head_dim": 64, "ffn_dim": 2048, "num_layers": 6}
_MEASURED = ("model.weights=random", "train.steps=1", "train.batch_size=12", "checkpoint.background_gib=0")
_PLAN_TOLERANCE = 0.15
# The workspaces of cuBLAS and cuDNN count as tensors, which matters only for a model as small as this one.
_GPU_WORKSPACE_GIB = 0.1


class _SafeLossScale(Callback):
    """Starts fp16 runs at a loss scale that cannot overflow. A skipped step is normal, but would spoil a comparison."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def on_train_start(self, step: int) -> None:
        self._backend.set_loss_scale(LossScale(2.0**10))


@dataclasses.dataclass
class Miniature:
    """Trains the doctor's runs in `folder`, on `dist`. `ranks` is the size of the largest group that will train."""

    folder: Path
    dist: DistContext
    ranks: int

    def train_and_compare(self, check: Check) -> Finding | None:
        """Train the check's run and compare it with its reference. Ranks other than the first return None."""
        # Each rank gets two micro-batches, the second of which is padding on all but one.
        config = self._config(check.name, *_MINIATURE, f"train.batch_size={2 * self.ranks + 1}", *check.overrides)
        if config.precision.compute == "bf16" and not all(self.dist.all_gather(has_bf16(self.dist.device))):
            return Finding(SKIPPED, "a GPU has no bf16")
        if self.dist.world_size % config.strategy.context_parallel:
            return Finding(SKIPPED, "needs an even number of ranks")

        precision = self._train(config, None if check.reference else self._initial_file(check))
        if self.dist.rank != 0:
            return None
        run = self._run(check.name)
        outcome, initial = Outcome.read(run), load_file(self._initial_file(check))
        if check.reference is None:
            return check_reference(outcome, initial)

        # Two runs in the same precision share their quantized weights, so only the arithmetic can set them apart.
        rounding = (None if check.on_ranks else precision.quantized) or DTYPE_NAMES[precision.compute]
        if rounding == "fp32" and self.dist.device.type == "cuda":
            rounding = "fp16"  # Convolutions run in TF32, which has the mantissa of fp16.
        description = f"{run.result['engine']}, against one device" if check.on_ranks else "against the reference"
        return compare(outcome, Outcome.read(self._run(check.reference)), initial, rounding, description)

    def check_memory_plan(self) -> Finding:
        """Train one step of a model with 25 million parameters, and set its plan beside its measured peak."""
        on_gpu = self.dist.device.type == "cuda"
        model = self.folder / "wide"
        shutil.copytree(TOY, model, ignore=shutil.ignore_patterns("*.safetensors"), copy_function=shutil.copyfile)
        model_config = model / "transformer" / "config.json"
        model_config.write_text(json.dumps(read_json(model_config) | _WIDE_MODEL))

        self._train(self._config("memory", f"model.path={json.dumps(str(model))}", *_MEASURED))
        run = self._run("memory")
        key, what = ("gpu_peak_gib", "tensors on the GPU") if on_gpu else ("host_peak_gib", "this process, on the CPU")
        planned, measured = run.result[f"planned_{key}"], run.result[key]
        shutil.rmtree(run.dir)

        detail = f"planned {planned:.2f} GiB and measured {measured:.2f} GiB for {what}"
        values = {"planned_gib": planned, "measured_gib": measured}
        if abs(planned - measured) > _PLAN_TOLERANCE * measured + (_GPU_WORKSPACE_GIB if on_gpu else 0):
            remedy = "Confirm a close plan with experiment=smoke before you rely on it, and please report this output."
            return Finding(WARNING, detail, remedy, values)
        return Finding(PASSED, detail, values=values)

    def _train(self, config: Config, initial_file: Path | None = None) -> Precision:
        """Train a run, and first write its trainable weights to `initial_file` if that is given."""
        dist = self.dist
        offload.MIN_MAPPED_BYTES = 4096  # So a miniature's tensors are pinned in the way that a real model's are.
        config.strategy.processes = dist.world_size  # Otherwise the plan would be for all of the machine's GPUs.
        if config.strategy.context_parallel > 1:
            dist = DistContext.initialize(config.strategy.context_parallel)
        with start_run(config) if dist.rank == 0 else contextlib.nullcontext():
            job = TrainingJob(config, dist)
            job.preflight()
            job.precompute()
            denoiser = job.load_denoiser()
            if initial_file:
                save_file(
                    {name: value.detach().cpu() for name, value in trainable_parameters(denoiser).items()}, initial_file
                )
            job.train(denoiser, _SafeLossScale(job.backend))
            del denoiser
            job.release()
        gc.freeze()  # Jobs collect garbage, and need not walk through the libraries that this one has imported.
        return job.precision

    def _config(self, name: str, *overrides: str) -> Config:
        """Compose the config of the run `name`. An override replaces an earlier one of the same key."""
        by_key = {text.partition("=")[0]: text for text in (*_COMMON, *overrides)}
        config = compose(*by_key.values())
        config.run.dir = str(self._run(name).dir)
        config.data.cache_dir = str(self.folder / "cache")
        return config

    def _run(self, name: str) -> Run:
        return Run(self.folder / "runs" / name)

    def _initial_file(self, check: Check) -> Path:
        """Return the file with the weights from which the check's run starts, which the first reference writes."""
        while check.reference:
            check = CHECKS[check.reference]
        return self.folder / f"{check.name}.safetensors"
