# DomainNet-126, continual: real to clipart, painting, sketch.
stream: ../streams/domainnet-real.yaml
model:
  checkpoint: models/best_real_2020.pth.tar  # AdaContrast's
  arch: resnet50
  resize: 256
  crop: 224
learners: learners/domainnet.yaml
batch_size: 128
