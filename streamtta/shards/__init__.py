"""WebDataset shards: finding, fetching, indexing and reading them."""
