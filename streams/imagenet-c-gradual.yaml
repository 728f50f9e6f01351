# ImageNet-C: each corruption at severities 1 to 5 and back to 1.
root: data/imagenet-c
domains:
  $kind-$level: {each: {kind: all, level: [1, 2, 3, 4, 5]}, shards: $kind/$level}
sequence:
  - {each: {kind: all, level: [1, 2, 3, 4, 5, 4, 3, 2, 1]}, domain: $kind-$level, samples: 5000}
