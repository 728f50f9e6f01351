# CCC: the published stream of continuously changing corruptions.
stream: ../streams/ccc.yaml
model:
  arch: torchvision/resnet50.imagenet1k_v1
  resize: null  # The images are 224 px already.
learners:
  - source
  - tent
  - {method: eata, name: rdumb, similarity_margin: 0.05, reset_every: 1000, source_data: false}
  - roid
  - {method: cng-sfda, strong_view: light}
