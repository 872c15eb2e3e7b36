"""Sweeps: where their jobs go, how each ends, and running them side by side."""
