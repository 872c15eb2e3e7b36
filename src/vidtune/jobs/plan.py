"""`vidtune plan`, which prints the memory that a job needs. The launcher also runs it to settle `strategy=auto`."""

import itertools

from vidtune.config.schema import Config
from vidtune.config.validate import with_overrides
from vidtune.denoiser.expert_schedule import schedule_experts
from vidtune.denoiser.prior import require_base_model
from vidtune.planning.idle_ranks import warn_of_idle_ranks
from vidtune.planning.plan import GIB, MemoryPlan, machine_for, this_machine
from vidtune.planning.planner import Planner
from vidtune.planning.search import SearchResult, StrategySearch
from vidtune.training.epochs import resolve_epochs
from vidtune.utils import console

_COLUMN_TITLES = {"gpu": "each GPU", "host": "host"}


def run(config: Config, for_training: bool = False) -> dict[str, object]:
    """Plan a job and print the plan. If the job does not fit, search for overrides under which it would.

    Args:
        config: The job's config. With `strategy=auto`, the plan is for the settings that the search chooses.
        for_training: Plan for this machine even if `hardware.*` describes another, and print no tables.

    Returns:
        The answer that `vidtune plan --json` prints.
    """
    resolve_epochs(config)
    machine = this_machine(config) if for_training else machine_for(config)
    planner = Planner.open(config, machine)
    # These two refuse the settings that training would.
    schedule_experts(config, planner.adapter)
    require_base_model(config, planner.adapter)

    automatic = config.strategy.backend == "auto"
    found = None
    if automatic:
        found = StrategySearch(planner, config, keep=True).fastest()
        # If nothing fits, the default strategy's plan shows what is too large.
        config = found.config if found else with_overrides(config, ["strategy=ddp"])
    plan = planner.plan(config)

    if not for_training:
        console.say(f"Model: {config.model.path or planner.adapter.parts}; largest bucket {planner.bucket} (F×H×W)")
        planner.adapter.parts.say_notes()
        console.say(f"Hardware: {plan.machine}\nPrecision: {planner.precision(config)}\n")
        _print_tables(plan)
        warn_of_idle_ranks(config, planner.adapter, machine.world_size)
        if plan.fits:
            console.say("It fits.")
    if not plan.fits:
        console.say(f"It does not fit: {plan.shortfall()}")
        found = None if automatic else StrategySearch(planner, config, keep=False).fastest()

    if found:
        lead = "strategy=auto chose" if automatic else "It would fit with"
        console.say(f"{lead}: {' '.join(found.overrides)}")
        for note in found.notes:
            console.say(f"Note: {note}")
    elif not plan.fits:
        console.say(
            "No memory optimizations make it fit. "
            "Lower data.size, data.frames or train.micro_batch, or train less with select."
        )
    return _answer(plan, found)


def _print_tables(plan: MemoryPlan) -> None:
    """Print each phase's total, and then the items of the phases that matter most."""
    places = [where for where in _COLUMN_TITLES if plan.peak(where)]
    totals = {where: plan.phases(where) for where in places}
    rows = []
    for phase in totals["host"]:
        rows.append([phase, *(_gib(totals[where][phase]) for where in places)])
    rows.append(["peak", *(_gib(plan.peak(where)) for where in places)])
    console.table(("GiB", *(_COLUMN_TITLES[where] for where in places)), rows)

    # Training and the disk are always itemized, and so is any phase that sets a peak.
    itemized = {"training", "disk"}
    for phases in totals.values():
        itemized.add(max(phases, key=phases.__getitem__))
    for phase, items in itertools.groupby(plan.items, key=lambda item: item.phase):
        if phase in itemized:
            by_place = sorted(items, key=lambda item: item.where)
            lines = [(item.name, item.where, _gib(item.size), item.source) for item in by_place]
            console.say()
            console.table((phase, "where", "GiB", "how"), lines)
    console.say(
        "\ntraced: by running the code on fake tensors. counted: from the model's tensors.\n"
        "modelled: by a formula. allowance: a fixed figure.\n"
    )


def _gib(size: float) -> str:
    return f"{size / GIB:6.2f}"


def _answer(plan: MemoryPlan, found: SearchResult | None) -> dict[str, object]:
    items = [
        {
            "phase": item.phase,
            "where": item.where,
            "name": item.name,
            "gib": round(item.size / GIB, 3),
            "source": item.source,
        }
        for item in plan.items
    ]
    return {
        "fits": plan.fits,
        "gpu_peak_gib": round(plan.peak("gpu") / GIB, 3),
        "host_peak_gib": round(plan.peak("host") / GIB, 3),
        "disk_gib": round(plan.peak("disk") / GIB, 3),
        "overrides": list(found.overrides) if found else [],
        "items": items,
    }
