"""Text for language models: reading a corpus, tokenizing and caching it, and conversations."""
