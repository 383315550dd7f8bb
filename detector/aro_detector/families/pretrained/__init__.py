"""Pretrained networks from the Hugging Face hub or a folder, for any family."""
