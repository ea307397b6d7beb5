"""Running a model over items, into a store."""
