# Tables 6 and 9: CNG-SFDA's ablations on VisDA-C.
stream: ../../streams/visda-c.yaml
model: {checkpoint: models/best_train_2020.pth.tar, arch: resnet101, resize: 256, crop: 224}
batch_size: 128
epochs: 30
learners: ../learners/ablation.yaml
published:
  title: CNG-SFDA, Tables 6 and 9
  metric: class accuracy
  columns: [aeroplane, bicycle, bus, car, horse, knife, motorcycle, person, plant, skateboard,
    train, truck]
  rows:
    pseudo-labels: 84.9
    with-clean: 88.0
    with-compactness: 89.6
    with-diversity: 89.0
    with-instance: 90.1
    cng-sfda: 90.5
    unweighted: 89.7
    linear: 90.0
