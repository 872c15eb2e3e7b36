"""Ways to spend less memory on a step."""
