"""This package draws the figures of runs and streams."""
