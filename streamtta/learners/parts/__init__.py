"""This package holds the parts that several methods share."""
