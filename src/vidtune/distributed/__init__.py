"""The backends that train on one or more devices: DDP, FSDP and DeepSpeed."""
