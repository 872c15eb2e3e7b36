"""A module for each verb. All wiring happens here."""
