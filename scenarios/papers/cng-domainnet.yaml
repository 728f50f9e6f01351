# Table 3, online: seven pairs of DomainNet-126's domains.
stream: ../../streams/domainnet-real.yaml
model: {arch: resnet50, resize: 256, crop: 224}
cases: ../cases/domainnet.yaml
reset: segment
batch_size: 128
score: frozen
learners:
  - source
  - tent
  - adacontrast
  - cng-sfda
published:
  title: CNG-SFDA, Table 3, online
  columns: [from-real/clipart, from-real/painting, from-painting/clipart, from-clipart/sketch,
    from-sketch/painting, from-real/sketch, from-painting/real]
  rows:
    source: [55.5, 62.7, 53.0, 46.9, 50.1, 46.3, 75.0, 55.6]
    tent: [58.5, 65.7, 57.9, 48.5, 52.4, 54.0, 67.0, 57.7]
    # The paper prints 64.5, though its mean implies 54.5.
    adacontrast: [61.1, 66.9, 60.8, 53.4, 62.7, 64.5, 78.9, 62.6]
    cng-sfda: [67.1, 69.0, 65.6, 59.1, 66.4, 59.9, 81.5, 66.9]
