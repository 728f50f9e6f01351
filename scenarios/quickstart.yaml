# CNG-SFDA and two baselines on five corrupted domains of Fashion-MNIST.
stream: ../streams/fashion-continual.yaml
model:
  checkpoint: bundled:fashion-mnist/model.pt
learners:
  - source
  - bn
  # This is the method as published, with the light view that is usual on corruptions.
  - {method: cng-sfda, strong_view: light}
