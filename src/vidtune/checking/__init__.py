"""Proves an adapter against its stock pipeline."""
