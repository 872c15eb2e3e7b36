"""Tar shards, read front to back as training goes."""
