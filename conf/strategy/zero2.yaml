# DeepSpeed: optimizer state and gradients are sharded.
backend: deepspeed
stage: 2
