# Frozen linear layers of the blocks in 4-bit NormalFloat. Needs bitsandbytes.
frozen: nf4
trainable: fp32
compute: auto
