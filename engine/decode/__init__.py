"""Generation: the decode loop, its KV pool and its sampling."""
