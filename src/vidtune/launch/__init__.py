"""Starts jobs and sweeps in child processes, on one node or under a cluster's launcher."""
