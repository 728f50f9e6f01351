# ImageNet-C: the 15 corruptions at severity 5, one after the other.
stream: ../streams/imagenet-c-continual.yaml
model:
  arch: torchvision/resnet50.imagenet1k_v1
  resize: null  # The images are 224 px already.
learners: learners/imagenet.yaml
