"""Pixels: decoding, corruptions, and the augmented views that learners make."""
