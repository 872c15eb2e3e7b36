# Trains the weights through which frames exchange information: SVD's temporal blocks, or self-attention in the other
# families.
mode: temporal
