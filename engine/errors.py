"""What the engine raises for a mistake that the user can put right."""


class ModelError(ValueError):
    """A model cannot be loaded or run as asked."""
