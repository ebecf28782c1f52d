"""The study of ways to round a pretrained model's weights."""
