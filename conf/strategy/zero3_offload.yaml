# DeepSpeed ZeRO-3 with CPU offload: the optimizer state and the weights are in CPU memory, or in strategy.nvme_path.
backend: deepspeed
stage: 3
offload: true
