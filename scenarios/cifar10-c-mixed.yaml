# CIFAR-10-C: the 15 corruptions shuffled together.
stream: ../streams/cifar10-c-mixed.yaml
model:
  checkpoint: models/Standard.pt  # Download it from RobustBench.
  arch: wrn-28-10
learners: learners/cifar.yaml
batch_size: 200
