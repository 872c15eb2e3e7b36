# Frozen linear layers of the blocks in 8-bit floats. Needs torchao.
frozen: fp8
trainable: fp32
compute: auto
