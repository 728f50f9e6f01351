# Severities that rise and fall, on Fashion-MNIST.
stream: ../streams/fashion-gradual.yaml
model:
  checkpoint: bundled:fashion-mnist/model.pt
learners:
  - source
  - bn
  - {method: cng-sfda, strong_view: light}
