# Mixed precision in the model's own dtype on a GPU, and fp32 on a CPU.
frozen: auto
trainable: fp32
compute: auto
