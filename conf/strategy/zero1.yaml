# DeepSpeed ZeRO-1 shards the optimizer state.
backend: deepspeed
stage: 1
