"""`view`: a page of a store's items, tokens and latents."""
