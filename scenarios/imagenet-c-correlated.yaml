# ImageNet-C: the 15 corruptions, with classes in runs (Dirichlet 0.1).
stream: ../streams/imagenet-c-correlated.yaml
model:
  arch: torchvision/resnet50.imagenet1k_v1
  resize: null  # The images are 224 px already.
learners: learners/imagenet.yaml
