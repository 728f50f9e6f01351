"""This package decides which sample arrives when, and loads the samples in that order."""
