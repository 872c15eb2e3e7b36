# FSDP2 shards the weights, gradients and optimizer state within each node, and replicates them across nodes.
backend: fsdp
