domains:
  log-shards:
    shards: .
sequence:
- log-shards
order: stored
