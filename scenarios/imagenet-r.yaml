# ImageNet-R: 30,000 renditions of 200 of ImageNet's classes.
stream: ../streams/imagenet-r.yaml
model:
  arch: torchvision/resnet50.imagenet1k_v1
  subset: data  # As published, the model answers only with these 200 classes.
learners: learners/imagenet.yaml
