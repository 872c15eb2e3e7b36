"""The typed config: its schema, composition and checks. Nothing here imports torch."""
