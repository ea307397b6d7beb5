"""Models that are trained to hide what they know."""
