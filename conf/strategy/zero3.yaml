# DeepSpeed ZeRO-3 shards the optimizer state, the gradients and the weights.
backend: deepspeed
stage: 3
