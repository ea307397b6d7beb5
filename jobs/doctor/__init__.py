"""`doctor`: check and time this machine."""
