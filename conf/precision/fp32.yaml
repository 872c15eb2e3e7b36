# All weights and computation are in fp32.
frozen: fp32
trainable: fp32
compute: fp32
