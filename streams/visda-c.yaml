# VisDA-C's real images, for a model trained on its synthetic ones.
root: data/visda-c
domains:
  real: {shards: .}
sequence: [real]
