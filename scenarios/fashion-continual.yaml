# Every learner on the quickstart's stream, over three seeds. Needs no download.
stream: ../streams/fashion-continual.yaml
model:
  checkpoint: bundled:fashion-mnist/model.pt
learners: learners/fashion.yaml
seeds: [0, 1, 2]
