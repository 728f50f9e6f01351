domains:
  loose-shards:
    shards: .
sequence:
- loose-shards
order: stored
