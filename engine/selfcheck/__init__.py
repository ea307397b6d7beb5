"""The check, on a tiny twin, of what a model may be run on."""
