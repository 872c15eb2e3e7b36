"""Memory optimizations: gradient checkpointing, CPU offload of activations, block swap and feed-forward chunking."""
