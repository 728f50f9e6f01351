stream:
  domains: {log: {shards: log-shards}}
  sequence: [log]
model: {checkpoint: model.pt}
batch_size: 8
threads: 1
learners: [source]
