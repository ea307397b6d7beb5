"""The ways to read an answer out of a model, one per file."""
