# Three corruptions of Fashion-MNIST, each rising from severity 1 to 5 and falling again.
root: bundled:fashion-mnist
domains:
  $kind: {each: &kinds {kind: [gaussian_noise, contrast, fog]}, shards: ., corrupt: $kind}
sequence:
  - each: *kinds
    sequence:
      - {domain: $kind, samples: 1600, severity: [1, 5]}
      - {domain: $kind, samples: 1600, severity: [5, 1]}
