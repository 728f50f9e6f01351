# Table 4, offline: six pairs of PACS's domains.
stream: ../../streams/pacs-photo.yaml
cases: ../cases/pacs.yaml
reset: segment
batch_size: 32
epochs: 50
learners:
  - {method: source, epochs: 0, score: frozen}
  - cng-sfda
published:
  title: CNG-SFDA, Table 4, offline
  columns: [from-photo/art, from-photo/cartoon, from-photo/sketch,
    from-art/photo, from-art/cartoon, from-art/sketch]
  rows:
    source: [58.0, 21.1, 27.8, 96.1, 48.6, 39.7, 48.6]
    cng-sfda: [92.2, 69.1, 66.2, 98.8, 83.0, 84.8, 82.4]
