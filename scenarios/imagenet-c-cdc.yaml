# ImageNet-C with ViT-B/16: continual dynamic change, as in DPCore.
stream: ../streams/imagenet-c-cdc.yaml
model:
  arch: timm/vit_base_patch16_224.augreg2_in21k_ft_in1k
  resize: null  # The images are 224 px already.
learners:
  - source
  - tent
  - {method: eata, similarity_margin: 0.05}
  - sar
  - roid
  - cotta
