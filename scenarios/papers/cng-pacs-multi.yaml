# Table 5: each domain of PACS from the other three, offline.
stream: ../../streams/pacs-photo.yaml
cases:
  to-$target:
    each: {target: [art, cartoon, photo, sketch]}
    model.checkpoint: models/resnet18-without-$target.pt
    stream.sequence: [$target]
batch_size: 32
epochs: 50
learners:
  - {method: source, epochs: 0, score: frozen}
  - {method: shot, epochs: 15, batch_size: 64}
  - cng-sfda
published:
  title: CNG-SFDA, Table 5
  columns: [to-art, to-cartoon, to-photo, to-sketch]
  rows:
    source: [77.9, 72.8, 95.7, 63.5, 77.5]
    shot: [90.7, 88.1, 98.5, 75.4, 88.2]
    cng-sfda: [93.7, 93.3, 98.7, 87.8, 93.4]
