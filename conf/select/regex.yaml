# Trains the parameters whose names match select.patterns.
mode: regex
