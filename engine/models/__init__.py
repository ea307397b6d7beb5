"""A model's files, config, tokenizer and blocks."""
