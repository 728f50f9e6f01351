# With batches of 1.
model: {checkpoint: /tmp/fixture/model.pt}
batch_size: 1
threads: 1
learners:
- source
- {method: bn}
seeds: [0]
stream:
  root: /tmp/fixture/shards
  domains:
    night:
      shards: [night]
  sequence:
  - {domain: night, samples: 12}
