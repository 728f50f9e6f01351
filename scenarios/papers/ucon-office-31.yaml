# UCon-SFDA on all six pairs of Office-31's domains.
stream: ../../streams/office-31.yaml
model: {arch: resnet50, resize: 256, crop: 224}
cases:
  from-amazon:
    model.checkpoint: models/generalDA/seed2019/office/A
    stream.sequence: [dslr, webcam]
  from-dslr:
    model.checkpoint: models/generalDA/seed2019/office/D
    stream.sequence: [amazon, webcam]
  from-webcam:
    model.checkpoint: models/generalDA/seed2019/office/W
    stream.sequence: [amazon, dslr]
reset: segment
epochs: 50
learners:
  - {method: source, epochs: 0, score: frozen}
  - &fixed
    method: ucon-sfda
    lr: 1e-4
    head_lr_factor: 10
    lr_decay: 0
    neighbours: 3
    dispersion_decay: 1
    consistency_weight: 1
    partial_weight: 0.05
    partial_classes: 2
    uncertain_ratio: 1.3
  - <<: *fixed
    name: ucon-auto
    consistency_weight: auto
    partial_classes: auto
    uncertain_ratio: margin
