# DeepSpeed ZeRO-2 shards the optimizer state and the gradients.
backend: deepspeed
stage: 2
