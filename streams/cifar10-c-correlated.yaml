# CIFAR-10-C: the 15 corruptions, with classes in runs (Dirichlet 0.1).
root: data/cifar10-c
domains:
  $kind: {each: {kind: all}, shards: $kind/5}
sequence:
  - {each: {kind: all}, domain: $kind}
order: {dirichlet: 0.1}
