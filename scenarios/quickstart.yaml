# CNG-SFDA and two baselines on five corrupted domains of Fashion-MNIST.
stream: ../streams/fashion-continual.yaml
model:
  checkpoint: bundled:fashion-mnist/model.pt
learners:
  - source
  - bn
  # The light view has no random crop, as is usual on corruption benchmarks.
  - {method: cng-sfda, strong_view: light}
