# These are the seven usual pairs of DomainNet-126's domains, with AdaContrast's checkpoints.
from-real:
  model.checkpoint: models/best_real_2020.pth.tar
  stream.sequence: [clipart, painting, sketch]
from-painting:
  model.checkpoint: models/best_painting_2020.pth.tar
  stream.sequence: [clipart, real]
from-clipart:
  model.checkpoint: models/best_clipart_2020.pth.tar
  stream.sequence: [sketch]
from-sketch:
  model.checkpoint: models/best_sketch_2020.pth.tar
  stream.sequence: [painting]
