"""Sparse autoencoders: loading, encoding and training."""
