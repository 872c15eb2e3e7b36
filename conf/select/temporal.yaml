# Trains the weights through which frames exchange information: SVD's temporal blocks, EasyAnimate V3's motion
# modules, or self-attention in the other families.
mode: temporal
