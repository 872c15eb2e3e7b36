# zero2, with optimizer state and the update on the host.
backend: deepspeed
stage: 2
offload: true
