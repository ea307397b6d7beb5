"""Captures that apply autoencoders and probes as they go."""
