"""One pass over a token tree: its plan, its KV cache, and the stage that runs it."""
