"""Zarr arrays, Parquet tables and commits. Knows no model."""
