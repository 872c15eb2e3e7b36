# fsdp, with the shards, their gradients and the update on the host.
backend: fsdp
offload: true
