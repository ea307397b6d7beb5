"""What the store raises for a mistake or a fault that the user can put right."""


class StoreError(ValueError):
    """A store is missing, incomplete, damaged or not the one that was asked for."""
