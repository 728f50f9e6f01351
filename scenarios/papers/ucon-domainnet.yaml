# UCon-SFDA on seven pairs of DomainNet-126's domains.
stream: ../../streams/domainnet-real.yaml
model: {arch: resnet50, resize: 256, crop: 224}
cases:
  from-real:
    model.checkpoint: models/generalDA/seed2019/domainnet/R
    stream.sequence: [clipart, painting, sketch]
  from-painting:
    model.checkpoint: models/generalDA/seed2019/domainnet/P
    stream.sequence: [clipart, real]
  from-clipart:
    model.checkpoint: models/generalDA/seed2019/domainnet/C
    stream.sequence: [sketch]
  from-sketch:
    model.checkpoint: models/generalDA/seed2019/domainnet/S
    stream.sequence: [painting]
reset: segment
epochs: 45
learners:
  - {method: source, epochs: 0, score: frozen}
  - &fixed
    method: ucon-sfda
    lr: 1e-4
    head_lr_factor: 10
    lr_decay: 0.3
    neighbours: 2
    dispersion_decay: 0.75
    consistency_weight: 0.5
    partial_weight: 0.1
    partial_classes: 2
    uncertain_ratio: 1.1
  - <<: *fixed
    name: ucon-auto
    consistency_weight: auto
    partial_classes: auto
    uncertain_ratio: margin
