stream: log-shards/stream.yaml
model: {checkpoint: model.pt}
batch_size: 8
threads: 1
learners: [source, bn]
