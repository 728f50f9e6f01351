# Tent collapses on a long stream, and the guard prevents it. Needs no download.
stream: ../streams/fashion-recurring.yaml
model:
  checkpoint: bundled:fashion-mnist/model.pt
learners:
  - source
  # A high rate brings on within minutes what takes far longer at the usual one.
  - &tent {method: tent, optimizer: adam, lr: 0.01}
  - {<<: *tent, name: guarded-tent, guard: true}
probes: {domains: clean, every: 80, samples: 1000}
