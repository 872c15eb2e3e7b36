# DeepSpeed: optimizer state is sharded.
backend: deepspeed
stage: 1
