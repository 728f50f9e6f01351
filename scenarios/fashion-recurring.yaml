# Five domains of Fashion-MNIST for 20 rounds.
stream: ../streams/fashion-recurring.yaml
model:
  checkpoint: bundled:fashion-mnist/model.pt
learners:
  - source
  - bn
  - {method: cng-sfda, strong_view: light}
probes: {domains: clean, every: 80, samples: 1000}
