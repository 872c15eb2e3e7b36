# The weights through which frames exchange information.
mode: temporal
