"""Where a model's sites are, as measured on its own code, and the hooks that reach them."""
