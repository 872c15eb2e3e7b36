# Frozen weights and compute in fp16 with loss scaling, trainable weights in fp32.
frozen: fp16
trainable: fp32
compute: fp16
