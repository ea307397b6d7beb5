"""MechELK: audits, blind elicitation, and their evaluation."""
