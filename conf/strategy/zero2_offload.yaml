# DeepSpeed ZeRO-2 with CPU offload: the optimizer state is in CPU memory, and the optimizer step runs on the CPU.
backend: deepspeed
stage: 2
offload: true
