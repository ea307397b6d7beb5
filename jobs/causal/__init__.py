"""Patching, causal knowledge scores and elicitation."""
