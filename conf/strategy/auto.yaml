# The fastest strategy and savers that fit, chosen by the planner before the run.
backend: auto
