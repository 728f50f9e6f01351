# PACS, for a model trained on photo.
root: data/pacs
domains:
  art: {shards: art_painting}
  cartoon: {shards: cartoon}
  photo: {shards: photo}
  sketch: {shards: sketch}
sequence: [art, cartoon, sketch]
