"""Activation patching and attribution patching."""
