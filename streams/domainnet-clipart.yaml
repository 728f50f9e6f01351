# DomainNet-126 in the continual benchmark's order for a model trained on clipart.
root: data/domainnet-126
domains:
  $name: {each: {name: [clipart, painting, real, sketch]}, shards: $name}
sequence: [sketch, real, painting]
