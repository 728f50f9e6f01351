# DomainNet-126, continual: sketch to painting, clipart, real.
stream: ../streams/domainnet-sketch.yaml
model:
  checkpoint: models/best_sketch_2020.pth.tar  # AdaContrast's
  arch: resnet50
  resize: 256
  crop: 224
learners: learners/domainnet.yaml
batch_size: 128
