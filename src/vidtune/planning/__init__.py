"""Estimates the memory and the time that a job will need, from configs alone.

`measurements` takes and caches what `sizes`, `tracing` and `encoders` can measure. From those, `planner` builds a
`plan` and `timing` estimates the hours. `choice` settles the settings that the user left open, `smaller` looks for
clips that would fit, and `monitor` connects all of this to a running job.
"""
