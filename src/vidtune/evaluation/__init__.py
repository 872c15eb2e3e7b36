"""Measures a model: held-out loss, sample videos and the check of an adapter against its stock pipeline."""
