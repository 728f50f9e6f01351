# PACS, photo to art: five offline epochs against one pass.
stream: ../streams/pacs-photo-to-art.yaml
model:
  checkpoint: models/photo.pt  # from `streamtta train`
score: frozen
learners:
  - bn
  - cng-sfda
  - {method: cng-sfda, name: cng-offline, epochs: 5}
  - {method: ucon-sfda, epochs: 5}
save_model: true
