# PACS: a model trained on photos meets art, cartoons and sketches in turn.
stream: ../streams/pacs-photo.yaml
model:
  checkpoint: models/photo.pt  # docs/papers.md says how to train it.
learners: [source, bn, tent, cng-sfda]
