"""What the environment says about this process: whether a launcher made it one rank of many."""

import os
import sys
from pathlib import Path

from vidtune.errors import UserError

_ACCELERATE_SETTINGS = ("USE_DEEPSPEED", "USE_FSDP", "MIXED_PRECISION", "DYNAMO_BACKEND", "GRADIENT_ACCUMULATION_STEPS")


def under_launcher() -> bool:
    """torchrun or `accelerate launch` has already started a process for each device."""
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def rank() -> int:
    return int(os.environ["RANK"]) if under_launcher() else 0


def refuse_conflicts(processes: int | None) -> None:
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS") or "1"
    if tasks != "1" and not under_launcher():
        raise UserError(
            f"SLURM started {tasks} tasks without RANK, LOCAL_RANK, WORLD_SIZE and MASTER_ADDR: "
            "each would train alone.\n"
            "Use `srun --ntasks=1` on one node, or one torchrun on each node (docs/distributed.md has the script)."
        )
    if os.environ.get("WORLD_SIZE", "1") != "1" and not under_launcher():
        raise UserError("WORLD_SIZE is set without RANK, LOCAL_RANK and MASTER_ADDR. Start the ranks with torchrun.")
    if under_launcher() and processes not in (None, int(os.environ["WORLD_SIZE"])):
        raise UserError(
            f"strategy.processes={processes}, but the launcher started {os.environ['WORLD_SIZE']}. Remove it."
        )
    for setting in _ACCELERATE_SETTINGS:
        value = os.environ.get(f"ACCELERATE_{setting}", "no")
        if value.lower() not in ("no", "false", "1" if setting.endswith("STEPS") else "0"):
            raise UserError(
                f"ACCELERATE_{setting}={value} would overrule the run's config. "
                "Turn it off in Accelerate, and use vidtune's strategy, precision and train keys."
            )


def report(message: str) -> None:
    """Prints an error. Under torchrun only a node's first failure is printed, since the rest follow from it."""
    own_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    try:
        if under_launcher() and own_file:
            (Path(own_file).parents[1] / "vidtune-error").touch(exist_ok=False)
    except FileExistsError:
        return
    except OSError:
        pass
    print(f"Error: {message}", file=sys.stderr, flush=True)
