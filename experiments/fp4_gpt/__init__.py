"""The study of matmul recipes in a small GPT."""
