# Quantizes the blocks' frozen linear layers to 8-bit floats. Needs the fp8 extra (torchao).
frozen: fp8
trainable: fp32
compute: auto
