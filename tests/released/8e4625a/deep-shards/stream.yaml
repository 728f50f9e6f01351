domains:
  deep-shards:
    shards: .
sequence:
- deep-shards
