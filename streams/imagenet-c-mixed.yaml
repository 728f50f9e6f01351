# ImageNet-C: the 15 corruptions shuffled together.
root: data/imagenet-c
domains:
  # For RobustBench's 5,000 images, add `keys: imagenet_test_image_ids.txt`.
  $kind: {each: {kind: all}, shards: $kind/5}
sequence:
  - mix: [{each: {kind: all}, domain: $kind}]
    samples: 75000
