"""This package gets a verdict from a few labels. It picks the images, and reads the answers."""
