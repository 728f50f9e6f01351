stream:
  root: shards
  domains: {train: {shards: train}, day: {shards: day}, night: {shards: night}}
  sequence: [day, night]
model: {checkpoint: model.pt}
batch_size: 8
threads: 1
source_data: {domain: train}
learners:
  - {method: aad, queue_size: 8}
  - {method: adacontrast, warmup: 8, queue_size: 12}
  - cmf
  - cotta
  - deyo
  - lame
  - {method: rmt, source_data: true}
  - roid
  - rotta
  - {method: santa, source_data: true}
  - {method: shot, epochs: 2}
  - t3a
