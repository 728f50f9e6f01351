# PACS's art alone, for a model trained on photo.
root: data/pacs
domains:
  art: {shards: art_painting}
sequence: [art]
