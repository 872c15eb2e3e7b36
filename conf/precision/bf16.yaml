# Frozen weights and compute in bf16, trainable weights in fp32.
frozen: bf16
trainable: fp32
compute: bf16
