"""Circuits: the effect of every edge between a model's heads and MLPs."""
