"""This package finds, downloads, indexes and reads WebDataset shards.

A shard is a tar file in which each sample has an image and usually a label. Start with `Samples` in
`samples.py`, which presents a domain's shards as one sequence.
"""
