stream:
  root: shards
  domains: {train: {shards: train}, day: {shards: day}, night: {shards: night}}
  sequence: [day, night]
model: {checkpoint: model.pt}
batch_size: 8
threads: 1
save_model: true
probes: {domains: day, samples: 4}
source_data: {domain: train}
learners:
  - source
  - bn
  - {method: pseudo-labels, lr: 0.01, threshold: 0.3}
  - {method: tent, lr: 0.05, guard: true, budget: 1.5, reset_every: 5}
  - {method: tent, name: gathering, lr: 0.05, batch_size: 3, gather: 8}
  - {method: cng-sfda, lr: 0.01, warmup: 8, queue_size: 12}
  - {method: ucon-sfda, epochs: 2, queue_size: 8}
  - {method: eata, source_data: true}
  - sar
  - steady
