# Tent collapses on a long stream, and the guard prevents it.
stream:
  root: bundled:fashion-mnist
  domains:
    noise: {shards: shard-000000.tar, corrupt: gaussian_noise}
    blur: {shards: shard-000001.tar, corrupt: motion_blur}
    contrast: {shards: shard-000002.tar, corrupt: contrast, severity: 3}
    clean: {shards: shard-000004.tar}
  sequence: {repeat: 8, sequence: [noise, blur, contrast]}
model:
  checkpoint: bundled:fashion-mnist/model.pt
learners:
  - source
  # The learning rate is far above the usual one, to cause the collapse.
  - &tent {method: tent, optimizer: adam, lr: 0.1}
  - {<<: *tent, name: guarded-tent, guard: true}
probes: {domains: clean, every: 100, samples: 1000}
