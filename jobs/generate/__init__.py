"""Generating into a store, and steering sweeps."""
