# PACS, for a model trained on art.
root: data/pacs
domains:
  art: {shards: art_painting}
  cartoon: {shards: cartoon}
  photo: {shards: photo}
  sketch: {shards: sketch}
sequence: [photo, cartoon, sketch]
