# Five corrupted domains of Fashion-MNIST, which come back for 20 rounds.
root: bundled:fashion-mnist
domains:
  noise: {shards: shard-000000.tar, corrupt: gaussian_noise, severity: 4, scale: 224}
  contrast: {shards: shard-000001.tar, corrupt: contrast, severity: 3, scale: 224}
  blur: {shards: shard-000002.tar, corrupt: motion_blur}
  impulse: {shards: shard-000003.tar, corrupt: impulse_noise, severity: 4, scale: 224}
  fog: {shards: shard-000004.tar, corrupt: fog}
  clean: {shards: .}
sequence:
  - repeat: 20
    sequence:
      - {each: {name: [noise, contrast, blur, impulse, fog]}, domain: $name, samples: 512}
