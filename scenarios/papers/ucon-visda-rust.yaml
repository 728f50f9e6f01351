# UCon-SFDA on VisDA-RUST, whose source and target have opposite imbalances.
stream: ../../streams/visda-rust.yaml
model: {checkpoint: models/specialCase/seed2019/VISDA-C/T, arch: resnet101, resize: 256, crop: 224}
epochs: 30
learners:
  - {method: source, epochs: 0, score: frozen}
  - &fixed
    method: ucon-sfda
    lr: 5e-5
    head_lr_factor: 20
    lr_decay: 0
    neighbours: 3
    dispersion_decay: 5
    consistency_weight: 0.5
    partial_weight: 0.1
    partial_classes: 2
    uncertain_ratio: 1.1
  - <<: *fixed
    name: ucon-auto
    consistency_weight: auto
    partial_classes: auto
    uncertain_ratio: margin
