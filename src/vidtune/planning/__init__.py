"""Estimates the memory that a job will need, from configs alone.

`planner` builds a `plan` out of the measurements in `sizes`, `tracing` and `encoders`. `search` looks for settings
that fit, and `monitor` connects the planner to a running job.
"""
