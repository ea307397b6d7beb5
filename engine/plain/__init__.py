"""The plain executor: a model's own forward pass, in batches sorted by length."""
