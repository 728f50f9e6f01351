# UCon-SFDA on Office-Home, with only 25 of the 65 classes in the targets.
stream: ../../streams/office-home-partial.yaml
model: {arch: resnet50, resize: 256, crop: 224}
cases:
  from-art:
    model.checkpoint: models/specialCase/seed2019/office-home/A
    stream.sequence: [clipart, product, real]
  from-clipart:
    model.checkpoint: models/specialCase/seed2019/office-home/C
    stream.sequence: [art, product, real]
  from-product:
    model.checkpoint: models/specialCase/seed2019/office-home/P
    stream.sequence: [art, clipart, real]
  from-real:
    model.checkpoint: models/specialCase/seed2019/office-home/R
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
    neighbours: 5
    dispersion_decay: 0.75
    consistency_weight: 1
    partial_weight: 0.1
    partial_classes: 2
    uncertain_ratio: 1.1
    dispersion_weight: 0.5
  - <<: *fixed
    name: ucon-auto
    consistency_weight: auto
    partial_classes: auto
    uncertain_ratio: margin
