# CIFAR-10-C: the 15 corruptions at severity 5, one after the other.
stream: ../streams/cifar10-c-continual.yaml
model:
  checkpoint: models/Standard.pt  # Download it from RobustBench.
  arch: wrn-28-10
learners: learners/cifar.yaml
batch_size: 200
