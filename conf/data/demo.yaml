# Generated clips of moving shapes.
source: demo
