"""This package decodes, resizes, corrupts and augments images."""
