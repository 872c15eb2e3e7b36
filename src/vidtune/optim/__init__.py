"""The optimizers, their parameter groups and their state, and the learning rate schedules. See docs/optimizers.md."""
