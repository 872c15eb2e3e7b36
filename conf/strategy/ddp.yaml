# One device, or a full copy of the model on each of several.
backend: accelerate
