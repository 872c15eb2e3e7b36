"""Training on one or more devices.

`base` defines the `Backend` interface, which `ddp`, `fsdp` and `deepspeed` implement, and `backends` picks one from the
config. `context` says which rank a process is. `parallelize` wraps the denoiser and has a backend load it.
"""
