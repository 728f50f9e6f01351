stream:
  root: shards
  domains: {day: {shards: day}, night: {shards: night}}
  sequence: [night]
model: {checkpoint: model.pt}
batch_size: 8
threads: 1
learners: [bn]
