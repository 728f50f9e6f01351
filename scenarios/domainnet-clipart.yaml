# DomainNet-126, continual: clipart to sketch, real, painting.
stream: ../streams/domainnet-clipart.yaml
model:
  checkpoint: models/best_clipart_2020.pth.tar  # AdaContrast's
  arch: resnet50
  resize: 256
  crop: 224
learners: learners/domainnet.yaml
batch_size: 128
