"""Translates between the tensor names of diffusers and transformers and those of each model's original release."""
