"""Says how sure a plan is that a job fits."""

from vidtune.planning.plan import GIB, MemoryPlan

# A plan may be this much too low, so a smaller margin is no promise.
TIGHT_MARGIN = 0.05


def describe_tight_fit(plan: MemoryPlan) -> str | None:
    """Return a sentence about the phase that is nearest to its limit, if the plan fits with less than 5% to spare."""
    limits = {"gpu": plan.machine.gpu_bytes, "host": plan.machine.host_bytes}
    margin, where, phase = min(
        (1 - size / limit, where, phase)
        for where, limit in limits.items()
        for phase, size in plan.phases(where).items()
    )
    if not 0 <= margin < TIGHT_MARGIN:
        return None
    place = "each GPU" if where == "gpu" else "the host"
    needed = plan.phases(where)[phase]
    return f"{phase} needs {needed / GIB:.1f} of the {limits[where] / GIB:.1f} GiB on {place}, leaving {margin:.1%}."
