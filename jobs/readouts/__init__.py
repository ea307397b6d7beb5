"""Lenses and probes: what a store can answer with no model loaded."""
