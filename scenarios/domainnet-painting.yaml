# DomainNet-126, continual: painting to real, sketch, clipart.
stream: ../streams/domainnet-painting.yaml
model:
  checkpoint: models/best_painting_2020.pth.tar  # AdaContrast's
  arch: resnet50
  resize: 256
  crop: 224
learners: learners/domainnet.yaml
batch_size: 128
