# Weights, optimizer state and computation are all in bf16. Updates use stochastic rounding.
frozen: bf16
trainable: bf16
compute: bf16
