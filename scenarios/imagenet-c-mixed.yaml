# ImageNet-C: the 15 corruptions shuffled together.
stream: ../streams/imagenet-c-mixed.yaml
model:
  arch: torchvision/resnet50.imagenet1k_v1
  resize: null  # The images are 224 px already.
learners: learners/imagenet.yaml
