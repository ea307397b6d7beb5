"""How a table prints a number."""


def decimal(value: float) -> str:
    """To three places, or to more where that would show 0 or 1 for a number that is neither."""
    if 0 < abs(value) < 1e-3:
        return f"{value:.2e}"
    places = 3
    while abs(value) < 1 and abs(round(value, places)) == 1 and places < 8:
        places += 1
    return f"{value:.{places}f}"
