# PACS, continual: photo to art, cartoon, sketch.
stream: ../streams/pacs-photo.yaml
model:
  checkpoint: models/photo.pt  # from `streamtta train`
learners: [source, bn, tent, cng-sfda]
