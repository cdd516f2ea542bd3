"""The folder that transformers' from_pretrained loads."""
