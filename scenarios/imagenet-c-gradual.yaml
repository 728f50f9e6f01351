# ImageNet-C: each corruption at severities 1 to 5 and back to 1.
stream: ../streams/imagenet-c-gradual.yaml
model:
  arch: torchvision/resnet50.imagenet1k_v1
  resize: null  # The images are 224 px already.
learners: learners/imagenet.yaml
