# The planner picks the fastest strategy and memory optimizations that fit, before the run starts.
backend: auto
