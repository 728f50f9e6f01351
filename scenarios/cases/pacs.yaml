# These are the six pairs of CNG-SFDA's Table 4. docs/papers.md says how to train the checkpoints.
from-photo: {model.checkpoint: models/photo.pt, stream.sequence: [art, cartoon, sketch]}
from-art: {model.checkpoint: models/art.pt, stream.sequence: [photo, cartoon, sketch]}
