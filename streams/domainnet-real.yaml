# DomainNet-126, in the usual continual order for a model trained on the domain `real`.
root: data/domainnet-126
domains:
  $name: {each: {name: [clipart, painting, real, sketch]}, shards: $name}
sequence: [clipart, painting, sketch]
