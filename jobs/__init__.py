"""What users run: everything that joins the engine to the store."""
