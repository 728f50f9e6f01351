domains:
  day:
    shards: day
  night:
    shards: night
  train:
    shards: train
sequence:
- day
- night
- train
