"""The base-against-tuned study and its report."""
