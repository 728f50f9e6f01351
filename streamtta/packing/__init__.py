"""This package converts a user's images into shards.

A layout is a way to store images, such as class folders or a log. `pack.py` recognises the layout,
that layout's module lists the images as a `Dataset`, and `writer.py` writes the shards.
"""
