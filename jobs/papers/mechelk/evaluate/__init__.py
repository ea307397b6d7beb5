"""MechELK and its baselines, scored on the same test items, and their report."""
