# Table 7: continual adaptation on DomainNet-126, from each source domain.
stream: ../../streams/domainnet-real.yaml
model: {arch: resnet50, resize: 256, crop: 224}
cases:
  from-real:
    model.checkpoint: models/best_real_2020.pth.tar
    stream.sequence: [clipart, painting, sketch]
  from-clipart:
    model.checkpoint: models/best_clipart_2020.pth.tar
    stream.sequence: [sketch, real, painting]
  from-painting:
    model.checkpoint: models/best_painting_2020.pth.tar
    stream.sequence: [real, sketch, clipart]
  from-sketch:
    model.checkpoint: models/best_sketch_2020.pth.tar
    stream.sequence: [painting, clipart, real]
batch_size: 128
learners:
  - source
  - {method: adacontrast, score: after}
  - cotta
  - sar
  - rotta
  - rmt
  - {method: cng-sfda, score: after, batch_size: 64}
published:
  title: CNG-SFDA, Table 7
  metric: error
  columns: [from-real, from-clipart, from-painting, from-sketch]
  rows:
    source: [45.3, 49.3, 41.7, 44.8, 45.3]
    adacontrast: [38.3, 38.8, 33.7, 32.7, 35.9]
    cotta: [43.4, 43.0, 36.4, 36.3, 39.8]
    sar: [42.8, 44.3, 37.7, 37.7, 40.6]
    rotta: [43.2, 44.0, 38.6, 37.6, 40.8]
    rmt: [37.6, 38.6, 33.3, 33.3, 35.7]
    cng-sfda: [37.7, 39.2, 31.5, 33.7, 35.5]
