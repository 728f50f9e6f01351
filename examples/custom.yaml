stream:
  root: bundled:fashion-mnist
  domains:
    clean: {shards: .}
    fog: {base: clean, corrupt: fog, severity: 3}
    snow: {base: clean, corrupt: snow}
  sequence:
    - {domain: clean, samples: 1500}
    - {ramp: [clean, fog], samples: 2000}
    - {domain: snow, samples: 2000, severity: [1, 5]}
    - {mix: [fog, snow], samples: 1500, order: {dirichlet: 0.1}}
model:
  checkpoint: bundled:fashion-mnist/model.pt
learners: [source, bn, {method: cng-sfda, strong_view: light}]
