"""The list of the doctor's checks, in the order in which they run."""

from collections.abc import Sequence
from typing import NamedTuple

from vidtune.errors import UserError, suggest

LIBRARIES = "libraries"
TORCH_BUILD = "torch build"
DRIVER = "driver"
MEMORY_PLAN = "memory plan"
COMPILER = "compiler"
PINNED_MEMORY = "pinned memory"
RUNS_DISK = "disk for runs"
CACHE_DISK = "disk for the cache"
LINKS = "links"
OTHER_RANKS = "other ranks"

# The optional packages, each with the module to import and the extra of vidtune that installs it.
PACKAGES = {
    "bitsandbytes": ("bitsandbytes.nn", "nf4"),
    "torchao": ("torchao.quantization", "fp8"),
    "deepspeed": ("deepspeed", "deepspeed"),
}
# The checks of attention kernels, each with its value of `speed.attention`.
KERNELS = {f"speed.attention={name}": name for name in ("flash", "cudnn", "efficient", "xformers", "flash_attn")}

_REFERENCE = "reference"
_LORA_REFERENCE = "reference select=lora"
# The references take the plainest path, so that the other runs are also a test of accumulation and recomputation.
_PLAIN = ("speed.attention=math", "memory.checkpointing=none", "train.micro_batch=${train.batch_size}")
_OFFLOAD = ("memory.offload_activations=true", "memory.stream_frozen=true", "memory.optimizer=paged")
# DeepSpeed keeps small tensors gathered, and a miniature has no others. A real model's are released after each use.
_RELEASE_WEIGHTS = tuple(
    f"strategy.deepspeed.zero_optimization.stage3_{key}=0"
    for key in ("param_persistence_threshold", "max_reuse_distance")
)
_STRATEGIES = ("ddp", "fsdp", "fsdp_offload", "zero1", "zero2", "zero2_offload", "zero3", "zero3_offload")
_LOSSY_PRECISIONS = ("bf16", "fp16", "bf16_pure", "fp8", "nf4")
_QUANTIZERS = {"fp8": "torchao", "nf4": "bitsandbytes"}

_REPORT_IT = "Please report it with this output."


class Check(NamedTuple):
    """One line of the report.

    Attributes:
        name: Its name in the report and for `--only`.
        remedy: What to do if it fails, crashes or hangs.
        needs: The checks without which it is skipped.
        on_ranks: Whether all ranks perform it together.
        overrides: The settings of the miniature's run, if it trains one.
        reference: The check with whose run that run is compared.
    """

    name: str
    remedy: str
    needs: tuple[str, ...] = (DRIVER,)
    on_ranks: bool = False
    overrides: tuple[str, ...] = ()
    reference: str | None = None


def _machine_checks() -> list[Check]:
    reinstall = "Install vidtune again in a new environment. constraints.txt lists the tested versions."
    disk = "Mend that disk, or use another: "
    checks = [
        Check(LIBRARIES, reinstall, ()),
        Check(TORCH_BUILD, "Mend the installation as described, and run the doctor again.", (LIBRARIES,)),
        Check(DRIVER, "Nothing can train on the GPU until this is mended. See what `nvidia-smi` says.", (LIBRARIES,)),
        # This comes early, because on a CPU it measures the peak of the whole process.
        Check(MEMORY_PLAN, f"Free 2 GiB on the device and on the host, and try again. Otherwise: {_REPORT_IT}"),
    ]
    for name in PACKAGES:
        remedy = f"Install {name} again for this version of torch, or uninstall it if you do not need it."
        checks.append(Check(name, remedy, (LIBRARIES,)))
    for name in KERNELS:
        checks.append(Check(name, "Name a kernel that passes in speed.attention, as `auto` might choose this one."))
    return [
        *checks,
        Check(COMPILER, "Install g++ and Python's headers (python3-dev), or leave speed.compile off."),
        Check(PINNED_MEMORY, "Raise the job's memory limit and `ulimit -l`, or train without CPU offload."),
        Check(RUNS_DISK, f"{disk}start vidtune in another folder, or set run.dir.", (LIBRARIES,)),
        Check(CACHE_DISK, f"{disk}set VIDTUNE_CACHE or data.cache_dir.", (LIBRARIES,)),
    ]


def _precision_settings(precision: str) -> tuple[str, ...]:
    # A LoRA has both frozen and trainable weights, so it uses all of a precision's dtypes. bf16_pure is for full runs.
    return (f"precision={precision}",) if precision == "bf16_pure" else (f"precision={precision}", "select=lora")


def _one_device_checks() -> list[Check]:
    def compared(name: str, overrides: Sequence[str], *packages: str) -> Check:
        reference = _LORA_REFERENCE if "select=lora" in overrides else _REFERENCE
        remedy = f"Do not train with {name} here. {_REPORT_IT}"
        return Check(name, remedy, (reference, *packages), overrides=tuple(overrides), reference=reference)

    remedy = f"Do not train on this machine until this is explained. {_REPORT_IT}"
    checks = [
        Check(_REFERENCE, remedy, overrides=_PLAIN),
        Check(_LORA_REFERENCE, remedy, overrides=(*_PLAIN, "select=lora")),
        compared("precision=fp32", ["precision=fp32"]),
    ]
    for precision in _LOSSY_PRECISIONS:
        packages = [_QUANTIZERS[precision]] if precision in _QUANTIZERS else []
        checks.append(compared(f"precision={precision}", _precision_settings(precision), *packages))
    return [*checks, compared("CPU offload", [*_OFFLOAD, "select=lora"])]


def _checks_on_ranks() -> list[Check]:
    def compared(strategy: str, precision: str | None = None) -> Check:
        name, overrides, reference = f"strategy={strategy}", [f"strategy={strategy}"], _REFERENCE
        if precision:
            reference = f"precision={precision}"
            name = f"{name} {reference}"
            overrides += _precision_settings(precision)
        if strategy.startswith("zero3"):
            overrides += _RELEASE_WEIGHTS
        needs = (LINKS, reference, "deepspeed") if strategy.startswith("zero") else (LINKS, reference)
        remedy = f"Do not train with {name} here: choose a strategy that passes. {_REPORT_IT}"
        return Check(name, remedy, needs, True, tuple(overrides), reference)

    others_remedy = "Mend those ranks, each of which has printed its own failures. All must reach MASTER_ADDR."
    links_remedy = (
        "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the network that joins the nodes, and give a container more "
        "shared memory (--shm-size). If NCCL_P2P_DISABLE=1 helps, turn off PCIe ACS or the IOMMU. NCCL_DEBUG=WARN "
        "adds NCCL's own reasons."
    )
    sharing = "strategy.context_parallel=2"
    sharing_remedy = f"Do not train with strategy.context_parallel here. {_REPORT_IT}"
    return [
        Check(OTHER_RANKS, others_remedy, (LIBRARIES,), on_ranks=True),
        Check(LINKS, links_remedy, on_ranks=True),
        *(compared(strategy) for strategy in _STRATEGIES),
        Check(sharing, sharing_remedy, (LINKS, _REFERENCE), True, (sharing,), _REFERENCE),
        *(compared("ddp", precision) for precision in _LOSSY_PRECISIONS),
        # The sharded strategies take no other precisions. The rest of them handle dtypes with the code of these three.
        *(compared(strategy, precision) for strategy in ("fsdp", "zero2", "zero3") for precision in ("bf16", "fp16")),
    ]


CHECKS = {check.name: check for check in (*_machine_checks(), *_one_device_checks(), *_checks_on_ranks())}


def select_checks(only: Sequence[str], under_launcher: bool) -> list[Check]:
    """Return all checks, or those that `only` names together with the ones that they need."""
    for name in only:
        if name not in CHECKS:
            raise UserError(f"--only {name} is not a check. {suggest(name, CHECKS)}")
    if OTHER_RANKS in only and not under_launcher:
        raise UserError(f"--only '{OTHER_RANKS}' has an effect only under a launcher such as torchrun. Remove it.")
    # Under a launcher each rank checks its own node, and this is the check that brings their failures into the report.
    wanted = {*(only or CHECKS), OTHER_RANKS} if under_launcher else set(only or CHECKS) - {OTHER_RANKS}
    for check in reversed(CHECKS.values()):  # A check needs only earlier ones.
        if check.name in wanted:
            wanted.update(check.needs)
    return [check for check in CHECKS.values() if check.name in wanted]
