# DeepSpeed: optimizer state, gradients and weights are sharded.
backend: deepspeed
stage: 3
