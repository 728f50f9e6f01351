# UCon-SFDA on VisDA-C.
stream: ../../streams/visda-c.yaml
model: {checkpoint: models/generalDA/seed2019/VISDA-C/T, arch: resnet101, resize: 256, crop: 224}
epochs: 30
learners:
  - {method: source, epochs: 0, score: frozen}
  - &fixed
    method: ucon-sfda
    lr: 5e-5
    head_lr_factor: 20
    lr_decay: 0
    neighbours: 5
    dispersion_decay: 5
    consistency_weight: 1
    partial_weight: 0.01
    partial_classes: 1
    uncertain_ratio: 1.1
  - <<: *fixed
    name: ucon-auto
    consistency_weight: auto
    partial_classes: auto
    uncertain_ratio: margin
