# Mixed precision: frozen weights and computation are in bf16, and trainable weights are in fp32.
frozen: bf16
trainable: fp32
compute: bf16
