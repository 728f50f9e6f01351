# ImageNet-C: the 15 corruptions for 20 rounds.
stream: ../streams/imagenet-c-recurring.yaml
model:
  arch: torchvision/resnet50.imagenet1k_v1
  resize: null  # The images are 224 px already.
learners: learners/imagenet.yaml
