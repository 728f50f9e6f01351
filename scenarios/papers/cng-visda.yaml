# Table 2, online: VisDA-C.
stream: ../../streams/visda-c.yaml
model: {checkpoint: models/best_train_2020.pth.tar, arch: resnet101, resize: 256, crop: 224}
batch_size: 128
score: frozen
learners:
  - source
  - tent
  - {method: shot, lr: 1e-4}
  - adacontrast
  - cng-sfda
published:
  title: CNG-SFDA, Table 2, online
  metric: class accuracy
  columns: [aeroplane, bicycle, bus, car, horse, knife, motorcycle, person, plant, skateboard,
    train, truck]
  rows:
    source: [57.2, 11.1, 42.4, 66.9, 55.0, 4.4, 81.1, 27.3, 57.9, 29.4, 86.7, 5.8, 43.8]
    tent: [86.9, 57.7, 77.4, 56.8, 87.3, 62.4, 86.6, 62.9, 71.2, 39.9, 84.8, 24.7, 66.5]
    shot: [90.5, 77.0, 76.2, 47.5, 87.9, 62.1, 75.9, 74.4, 83.3, 47.0, 84.2, 41.6, 70.6]
    adacontrast: [95.0, 68.0, 82.7, 69.6, 94.3, 80.8, 90.3, 79.6, 90.6, 69.7, 87.6, 36.0, 78.7]
    cng-sfda: [96.7, 82.2, 89.3, 82.7, 96.9, 94.8, 94.2, 86.6, 94.9, 91.4, 89.8, 42.3, 86.8]
