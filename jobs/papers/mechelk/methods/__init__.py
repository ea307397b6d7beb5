"""The methods of `evaluate` that stand on MechELK's evidence, one per file."""
