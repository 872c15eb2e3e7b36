"""Loads a model's components from a folder, from the hub or with random weights."""
