# UCon-SFDA on all twelve pairs of Office-Home's domains.
stream: ../../streams/office-home.yaml
model: {arch: resnet50, resize: 256, crop: 224}
cases:
  from-art:
    model.checkpoint: models/generalDA/seed2019/office-home/A
    stream.sequence: [clipart, product, real]
  from-clipart:
    model.checkpoint: models/generalDA/seed2019/office-home/C
    stream.sequence: [art, product, real]
  from-product:
    model.checkpoint: models/generalDA/seed2019/office-home/P
    stream.sequence: [art, clipart, real]
  from-real:
    model.checkpoint: models/generalDA/seed2019/office-home/R
    stream.sequence: [art, clipart, product]
reset: segment
epochs: 45
learners:
  - {method: source, epochs: 0, score: frozen}
  - &fixed
    method: ucon-sfda
    lr: 5e-4
    head_lr_factor: 2
    lr_decay: 0.75
    neighbours: 3
    dispersion_decay: 0
    consistency_weight: 0.5
    partial_weight: 0.001
    partial_classes: 2
    uncertain_ratio: 1.1
  - <<: *fixed
    name: ucon-auto
    consistency_weight: auto
    partial_classes: auto
    uncertain_ratio: margin
