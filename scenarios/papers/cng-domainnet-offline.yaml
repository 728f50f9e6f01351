# Table 3, offline: seven pairs of DomainNet-126's domains.
stream: ../../streams/domainnet-real.yaml
model: {arch: resnet50, resize: 256, crop: 224}
cases: ../cases/domainnet.yaml
reset: segment
batch_size: 128
epochs: 15
learners:
  - {method: source, epochs: 0, score: frozen}
  - {method: shot, batch_size: 64}
  - adacontrast
  - cng-sfda
published:
  title: CNG-SFDA, Table 3, offline
  columns: [from-real/clipart, from-real/painting, from-painting/clipart, from-clipart/sketch,
    from-sketch/painting, from-real/sketch, from-painting/real]
  rows:
    source: [55.5, 62.7, 53.0, 46.9, 50.1, 46.3, 75.0, 55.6]
    shot: [67.7, 68.4, 66.9, 60.1, 66.1, 59.9, 80.8, 67.1]
    adacontrast: [69.7, 69.0, 68.6, 58.4, 66.6, 60.5, 80.2, 67.6]
    cng-sfda: [73.7, 72.2, 71.7, 60.6, 67.8, 64.7, 83.2, 70.4]
