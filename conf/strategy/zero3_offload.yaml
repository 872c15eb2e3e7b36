# zero3, with optimizer state and weights on the host, or under strategy.nvme_path.
backend: deepspeed
stage: 3
offload: true
