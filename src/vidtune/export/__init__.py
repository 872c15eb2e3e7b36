"""Writes a checkpoint as files that diffusers or ComfyUI can load."""
