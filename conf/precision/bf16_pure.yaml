# Trainable weights and optimizer state in bf16 too, with stochastic rounding.
frozen: bf16
trainable: bf16
compute: bf16
