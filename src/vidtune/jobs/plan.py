"""`vidtune plan`, which prints the memory and the time that a job needs, and what would fit if it does not."""

import itertools
import shlex

from vidtune.config.schema import Config
from vidtune.config.validate import with_overrides
from vidtune.config.validate_data import datasets
from vidtune.data.buckets import Buckets
from vidtune.denoiser.build import trainable_parameters
from vidtune.denoiser.expert_schedule import schedule_experts
from vidtune.denoiser.experts import create_meta_denoisers, empty_denoiser, resolve_run_selection
from vidtune.denoiser.prior import require_base_model
from vidtune.denoiser.token_routing import require_routing
from vidtune.evaluation.conditioning import sampling_buckets
from vidtune.optim.groups import describe_groups
from vidtune.planning.choice import choose_settings
from vidtune.planning.idle_ranks import warn_of_idle_ranks
from vidtune.planning.margin import describe_tight_fit
from vidtune.planning.plan import GIB, MemoryPlan, machine_for
from vidtune.planning.planner import Planner
from vidtune.planning.search import SearchResult, StrategySearch
from vidtune.planning.smaller import largest_that_fits, share_that_fits
from vidtune.planning.spare import Overrides, room_now, room_when_idle, training_peak
from vidtune.planning.timing import TimeEstimate, estimate_job
from vidtune.training.epochs import resolve_epochs
from vidtune.utils import console

_COLUMN_TITLES = {"gpu": "each GPU", "host": "host"}


def run(config: Config) -> dict[str, object]:
    """Plan a job and print the plan. If the job does not fit, search for overrides under which it would.

    Returns:
        The answer that `vidtune plan --json` prints.
    """
    resolve_epochs(config)
    machine = machine_for(config)
    planner = Planner.open(config, machine)
    # These refuse the settings that training would.
    schedule_experts(config, planner.adapter)
    require_base_model(config, planner.adapter)
    require_routing(config, planner.adapter)
    if config.optim.groups:
        _require_groups_match(config, planner)

    automatic = config.strategy.backend == "auto"
    is_described = bool(config.hardware.gpus or config.hardware.gpu or config.hardware.gpu_gib)
    choice = choose_settings(config, lambda: planner, room_when_idle(machine) if is_described else room_now(machine))
    if choice is None:
        # Nothing fits, and the plan for the leanest settings shows what is too large.
        lean = next(StrategySearch(planner, config, keep=True).leanest(), None)
        shown = lean[0] if lean else SearchResult(("strategy=ddp",), with_overrides(config, ["strategy=ddp"]))
    elif is_described and not automatic:
        # Whoever describes a machine asks what it must have, and not how much of it a job would spend on speed.
        shown = SearchResult((), config)
    else:
        shown = choice
    plan = planner.plan(shown.config)

    console.say(f"Model: {config.model.path or planner.adapter.parts}; largest bucket {planner.bucket} (F×H×W)")
    planner.adapter.parts.say_notes()
    _warn_of_rounded_sizes(config, planner)
    console.say(f"Hardware: {plan.machine}\nPrecision: {planner.precision(shown.config)}\n")
    _print_tables(plan)
    estimate = estimate_job(planner, (choice or shown).config)
    _print_time(estimate)
    warn_of_idle_ranks(shown.config, planner.adapter, machine.world_size)

    answer = _answer(plan, estimate)
    if choice and plan.fits:
        tight = describe_tight_fit(plan)
        console.say(f"It fits, but it is tight: {tight}" if tight else "It fits.")
        _print_choice(planner, config, choice, is_shown=shown is choice)
        overrides = list(choice.overrides)
        return answer | {"tight": bool(tight), "chosen": overrides, "overrides": overrides if automatic else []}

    if automatic:
        console.say(f"The tables use the settings that need the least device memory: {' '.join(shown.overrides)}")
        console.say(f"It does not fit, with these or with any others: {plan.shortfall()}")
        advice = None
    else:
        console.say(f"It does not fit: {plan.shortfall()}")
        advice = StrategySearch(planner, config, keep=False).fastest()
    if advice:
        _print_overrides("It would fit with", advice)
    else:
        console.say("No memory optimizations make it fit.")
    smaller = _offer_smaller_clips(planner, config, own_settings=advice is not None)
    if not (advice or smaller):
        console.say("Nor would smaller clips. Lower train.micro_batch, train less with select, or use more memory.")
    return answer | {"overrides": list(advice.overrides) if advice else [], "smaller": list(smaller)}


def _offer_smaller_clips(planner: Planner, config: Config, own_settings: bool) -> Overrides:
    """Print and return the overrides for the largest clips that fit, with the user's settings or with the leanest."""
    automatic = config.strategy.backend == "auto"
    levels = [[SearchResult((), config)]] if own_settings else StrategySearch(planner, config, automatic).leanest()
    for variants in levels:
        settings = variants[0]
        if planner.plan(settings.config).peak("host") > planner.machine.host_bytes:
            settings = max(variants, key=lambda variant: share_that_fits(planner.plan(variant.config)))
        if found := largest_that_fits(planner, settings.config):
            # `strategy=auto` finds these settings again, or faster ones.
            overrides = found.overrides if automatic else (*found.overrides, *settings.overrides)
            if own_settings:
                lead = "Or with your own settings, the"
            else:
                lead = f"With {' '.join(settings.lossy) or 'no further lossy setting'}, the"
            console.say(f"{lead} largest clips that fit are about {found.bucket}: {shlex.join(overrides)}")
            for note in settings.notes:
                console.say(f"Note: {note}")
            return overrides
    return ()


def _require_groups_match(config: Config, planner: Planner) -> None:
    """Raise the UserError that training would for `optim.groups`. The planner's own denoiser lacks some blocks."""
    adapter, model = planner.adapter, empty_denoiser(planner.adapter)
    selection = resolve_run_selection(config.select, adapter, model, None)
    create_meta_denoisers(config, adapter, selection, planner.precision(config), model)
    describe_groups(trainable_parameters(model), selection.learning_rate, config.optim)


def _warn_of_rounded_sizes(config: Config, planner: Planner) -> None:
    """Print the warnings that training would about sizes and lengths that the model cannot take."""
    tables = [Buckets(data, planner.adapter.geometry()) for data, _ in datasets(config.data)]
    for notice in dict.fromkeys(notice for table in tables for notice in table.notices):
        console.warn(notice)
    if config.validation.enabled and config.validation.sample_count(config.train.steps):
        sampling_buckets(config, planner.adapter)  # This prints its own.


def _print_choice(planner: Planner, config: Config, choice: SearchResult, is_shown: bool) -> None:
    """Print what training would choose, and the memory for that unless the tables have shown it."""
    if config.strategy.backend == "auto":
        _print_overrides("strategy=auto chose", choice)
    elif choice.overrides:
        _print_overrides("Training would choose", choice)
        if not is_shown and choice.config.memory != config.memory:
            peak = training_peak(planner, choice.config)
            console.say(f"That spends spare memory, and a step then takes {peak / GIB:.1f} GiB on each GPU.")


def _print_overrides(lead: str, settings: SearchResult) -> None:
    console.say(f"{lead}: {' '.join(settings.overrides)}")
    for note in settings.notes:
        console.say(f"Note: {note}")


def _print_time(estimate: TimeEstimate) -> None:
    rows = [(name, duration, duration.covers) for name, duration in estimate.phases.items()]
    console.table(("time", "estimate", "for"), [*rows, ("in all", estimate.total, "")])
    console.say("\nThe times are estimates, from the traced FLOPs and round figures for the hardware.")
    console.say(f"{estimate.assumption}\n" if estimate.assumption else "")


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


def _hours(seconds: float) -> float:
    return float(f"{seconds / 3600:.3g}")


def _answer(plan: MemoryPlan, estimate: TimeEstimate) -> dict[str, object]:
    """Return every field of the answer, with those that are for the caller to fill in left empty."""
    total = estimate.total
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
        "tight": False,
        "hours": _hours((total.low + total.high) / 2),
        "hours_range": [_hours(total.low), _hours(total.high)],
        "hours_by_phase": {name: [_hours(one.low), _hours(one.high)] for name, one in estimate.phases.items()},
        "chosen": [],
        "overrides": [],
        "smaller": [],
        "items": items,
    }
