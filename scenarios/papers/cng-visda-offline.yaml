# Table 2, offline: VisDA-C.
stream: ../../streams/visda-c.yaml
model: {checkpoint: models/best_train_2020.pth.tar, arch: resnet101, resize: 256, crop: 224}
batch_size: 128
epochs: 30
learners:
  - {method: source, epochs: 0, score: frozen}
  - {method: shot, epochs: 15, batch_size: 64, lr: 1e-4}
  - {method: aad, epochs: 15, batch_size: 64, lr_decay: 0.75, neighbours: 5, dispersion_decay: 5}
  - {method: adacontrast, epochs: 15}
  - cng-sfda
published:
  title: CNG-SFDA, Table 2, offline
  metric: class accuracy
  columns: [aeroplane, bicycle, bus, car, horse, knife, motorcycle, person, plant, skateboard,
    train, truck]
  rows:
    source: [57.2, 11.1, 42.4, 66.9, 55.0, 4.4, 81.1, 27.3, 57.9, 29.4, 86.7, 5.8, 43.8]
    shot: [95.3, 87.5, 78.7, 55.6, 94.1, 94.2, 81.4, 80.0, 91.8, 90.7, 86.5, 59.8, 83.0]
    aad: [97.4, 90.5, 80.8, 76.2, 97.3, 96.1, 89.8, 82.9, 95.5, 93.0, 92.0, 64.7, 88.0]
    adacontrast: [97.2, 83.6, 84.0, 77.2, 96.9, 94.4, 91.6, 84.9, 94.5, 93.3, 94.1, 45.9, 86.5]
    cng-sfda: [98.0, 90.2, 91.3, 88.9, 98.1, 96.2, 94.7, 88.6, 97.7, 97.3, 95.3, 49.5, 90.5]
