"""Zarr arrays of rows: their metadata, their shards, and passes over them."""
