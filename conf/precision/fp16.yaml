# Mixed precision with loss scaling: frozen weights and computation are in fp16, and trainable weights are in fp32.
frozen: fp16
trainable: fp32
compute: fp16
