"""What jobs raise for a mistake that the user can put right."""


class InputError(ValueError):
    """The data or the settings of a job cannot be used."""
