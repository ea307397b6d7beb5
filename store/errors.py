"""What the store raises for a mistake or a fault that the user can put right."""


class StoreError(ValueError):
    """A store is missing, incomplete, damaged or not the one that was asked for."""


class OvertakenError(StoreError):
    """Another writer added to a store first, so what was decided from its segments is stale."""
