# With batches of 4.
model: {checkpoint: /tmp/fixture/model.pt}
batch_size: 4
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
  - {domain: night, samples: 24}
