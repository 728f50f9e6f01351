# CIFAR-10-C: the 15 corruptions for 20 rounds.
root: data/cifar10-c
domains:
  $kind: {each: {kind: all}, shards: $kind/5}
sequence:
  - repeat: 20
    sequence:
      - {each: {kind: all}, domain: $kind}
