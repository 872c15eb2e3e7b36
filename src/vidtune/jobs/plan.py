"""`vidtune plan`, which is also how `strategy=auto` is settled."""

import itertools

from vidtune.config.schema import Config
from vidtune.config.validate import with_overrides
from vidtune.planning.plan import GIB, MemoryPlan, machine_for, this_machine
from vidtune.planning.planner import Planner
from vidtune.planning.search import Search
from vidtune.utils import console

_PLACES = {"gpu": "each GPU", "host": "host"}


def run(config: Config, for_training: bool = False) -> dict[str, object]:
    """`for_training` plans for what is here, and says only what was chosen."""
    planner = Planner(config, this_machine(config) if for_training else machine_for(config))
    automatic, found = config.strategy.backend == "auto", None
    if automatic:
        found = Search(planner, config, keep=True).fastest()
        config = found.config if found else with_overrides(config, ["strategy=ddp"])
    plan = planner.plan(config)
    if not for_training:
        console.say(f"Model: {config.model.path or planner.adapter.parts}; largest bucket {planner.bucket} (F×H×W)")
        console.say(f"Hardware: {plan.machine}\nPrecision: {planner.precision(config)}\n")
        _show(plan)
    if not plan.fits:
        console.say(f"It does not fit: {plan.shortfall()}")
        found = None if automatic else Search(planner, config, keep=False).fastest()
    elif not for_training:
        console.say("It fits.")
    if found:
        console.say(f"{'strategy=auto chose' if automatic else 'It would fit with'}: {' '.join(found.overrides)}")
        for note in found.notes:
            console.say(f"Note: {note}")
    elif not plan.fits:
        console.say(
            "No savers make it fit. Lower data.size, data.frames or train.micro_batch, or train less with select."
        )
    return {
        "fits": plan.fits,
        **{f"{where}_peak_gib": round(plan.peak(where) / GIB, 3) for where in _PLACES},
        "disk_gib": round(plan.peak("disk") / GIB, 3),
        "overrides": list(found.overrides) if found else [],
        "items": [
            {"phase": phase, "where": where, "name": name, "gib": round(size / GIB, 3), "source": source}
            for phase, where, name, size, source, _ in plan.items
        ],
    }


def _show(plan: MemoryPlan) -> None:
    places = {where: label for where, label in _PLACES.items() if plan.peak(where)}
    totals = {where: plan.phases(where) for where in places}
    rows = [[phase, *(_gib(totals[where][phase]) for where in places)] for phase in totals["host"]]
    console.table(("GiB", *places.values()), [*rows, ["peak", *(_gib(plan.peak(where)) for where in places)]])
    # Training is always itemised, and so is any phase that sets a peak.
    shown = {"training", "disk", *(max(phases, key=phases.__getitem__) for phases in totals.values())}
    for phase, items in itertools.groupby(
        (item for item in plan.items if item.phase in shown), lambda item: item.phase
    ):
        ordered = sorted(items, key=lambda item: item.where)
        console.say()
        console.table((phase, "where", "GiB", "how"), [(i.name, i.where, _gib(i.size), i.source) for i in ordered])
    console.say(
        "\ntraced: by running the code on fake tensors. counted: from the model's tensors.\n"
        "modelled: by a formula. allowance: a fixed figure.\n"
    )


def _gib(size: float) -> str:
    return f"{size / GIB:6.2f}"
