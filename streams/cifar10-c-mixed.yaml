# CIFAR-10-C: the 15 corruptions shuffled together.
root: data/cifar10-c
domains:
  $kind: {each: {kind: all}, shards: $kind/5}
sequence:
  - mix: [{each: {kind: all}, domain: $kind}]
