"""From images as people keep them to shards. Each layout has a file that lists its items."""
