# CCC made from Fashion-MNIST, calibrated so that the source model gets 40% right.
root: bundled:fashion-mnist
domains:
  clean: {shards: .}
  ccc: {base: clean, ccc: {accuracy: 0.4, transition: 4000, scale: 224}}
sequence:
  - {domain: ccc, samples: 100000}
