"""This package makes pixels: it decodes, resizes, corrupts and augments images."""
