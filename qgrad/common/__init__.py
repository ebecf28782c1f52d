"""Small helpers that know nothing of number formats, and that every other package may use."""
