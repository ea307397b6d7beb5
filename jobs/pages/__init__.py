"""Interactive pages that need no network, with their scripts and styles."""
