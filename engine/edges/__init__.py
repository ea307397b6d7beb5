"""A model as a graph of heads and MLPs, and what happens when its edges are patched."""
