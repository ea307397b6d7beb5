"""What jobs raise for a mistake that the user can put right."""


class InputError(ValueError):
    """The data or the settings of a job cannot be used."""


def excerpt(value: object, length: int = 50) -> str:
    """A value, quoted and cut to fit in a message."""
    text = str(value)
    return repr(text if len(text) <= length else text[:length] + "…")
