"""Faster ways to compute the same step."""
