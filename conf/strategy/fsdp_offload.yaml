# FSDP2 with CPU offload: the shards and their gradients are in CPU memory, and the optimizer step runs on the CPU.
backend: fsdp
offload: true
