# Tables 6 and 9: CNG-SFDA's ablations on PACS.
stream: ../../streams/pacs-photo.yaml
cases: ../cases/pacs.yaml
reset: segment
batch_size: 32
epochs: 50
learners: ../learners/ablation.yaml
published:
  title: CNG-SFDA, Tables 6 and 9
  columns: [from-photo/art, from-photo/cartoon, from-photo/sketch,
    from-art/photo, from-art/cartoon, from-art/sketch]
  rows:
    pseudo-labels: 75.7
    with-clean: 78.8
    with-compactness: 79.7
    with-diversity: 80.6
    with-instance: 81.1
    cng-sfda: 82.4
    unweighted: 80.7
    linear: 82.1
