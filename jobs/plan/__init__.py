"""What a capture would need, worked out before it runs."""
