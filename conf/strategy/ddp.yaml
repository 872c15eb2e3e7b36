# Trains on one device, or with data parallelism and a full copy of the model on each device.
backend: accelerate
