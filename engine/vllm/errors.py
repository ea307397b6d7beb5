"""What the vLLM back end refuses both before it starts and while it runs."""

NO_EDITS = "vLLM cannot edit residuals or take gradients. Use --backend native for this."
