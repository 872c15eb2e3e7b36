"""The `Adapter` interface, the model families that implement it, and the code that runs their encoders."""
