# The model's own dtype on a GPU, fp32 on a CPU.
frozen: auto
trainable: fp32
compute: auto
