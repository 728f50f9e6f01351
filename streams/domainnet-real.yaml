# DomainNet-126 in the continual benchmark's order for a model trained on real.
root: data/domainnet-126
domains:
  $name: {each: {name: [clipart, painting, real, sketch]}, shards: $name}
sequence: [clipart, painting, sketch]
