"""From a user's files to items, prompts and token ids."""
