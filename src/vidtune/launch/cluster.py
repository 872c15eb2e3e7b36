"""Reads the environment to tell whether torchrun, Accelerate or SLURM started this process as one rank of many."""

import os
from pathlib import Path

from vidtune.errors import UserError
from vidtune.utils import console

# The variables with which Accelerate would overrule the config, each with the values that mean "off".
_ACCELERATE_OFF_VALUES = {
    "ACCELERATE_USE_DEEPSPEED": ("no", "false", "0"),
    "ACCELERATE_USE_FSDP": ("no", "false", "0"),
    "ACCELERATE_MIXED_PRECISION": ("no", "false", "0"),
    "ACCELERATE_DYNAMO_BACKEND": ("no", "false", "0"),
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": ("no", "false", "1"),
}


def under_launcher() -> bool:
    """Return whether torchrun or `accelerate launch` has already started a process for each device."""
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def rank() -> int:
    """Return the rank that an outside launcher gave this process, or 0 if there is no such launcher."""
    return int(os.environ["RANK"]) if under_launcher() else 0


def refuse_conflicts(processes: int | None) -> None:
    """Raise UserError if the environment is only half set up for several ranks, or if it contradicts the config.

    Args:
        processes: The config's `strategy.processes`.
    """
    if under_launcher():
        world_size = os.environ["WORLD_SIZE"]
        if processes not in (None, int(world_size)):
            raise UserError(f"strategy.processes={processes}, but the launcher started {world_size}. Remove it.")
    else:
        # SLURM_NTASKS is only what was allocated. A batch script that does not call srun is one process all the same.
        tasks = os.environ.get("SLURM_STEP_NUM_TASKS") or "1"
        if tasks != "1":
            raise UserError(
                f"SLURM started {tasks} tasks without RANK, LOCAL_RANK, WORLD_SIZE and MASTER_ADDR: "
                "each would train alone.\n"
                "Use `srun --ntasks=1` on one node, or one torchrun on each node (docs/distributed.md has the script)."
            )
        if os.environ.get("WORLD_SIZE", "1") != "1":
            raise UserError(
                "WORLD_SIZE is set without RANK, LOCAL_RANK and MASTER_ADDR. Start the ranks with torchrun."
            )
    for variable, off_values in _ACCELERATE_OFF_VALUES.items():
        value = os.environ.get(variable, "no")
        if value.lower() not in off_values:
            raise UserError(
                f"{variable}={value} would overrule the run's config. "
                "Turn it off in Accelerate, and use vidtune's strategy, precision and train keys."
            )


def print_error(message: str) -> None:
    """Print an error. Under torchrun only the first on each node is printed, since the rest follow from it."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if under_launcher() and error_file:
        # torchrun gives each rank a folder inside one that the node's ranks share. The first to fail marks that one.
        marker = Path(error_file).parents[1] / "vidtune-error"
        try:
            marker.touch(exist_ok=False)
        except FileExistsError:
            return
        except OSError:
            pass  # Printing an error twice is better than not printing it.
    console.alert(f"Error: {message}")
