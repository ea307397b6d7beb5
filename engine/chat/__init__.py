"""Conversations through a model's chat template."""
