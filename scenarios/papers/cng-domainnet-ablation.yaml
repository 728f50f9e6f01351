# Tables 6 and 9: CNG-SFDA's ablations on DomainNet-126.
stream: ../../streams/domainnet-real.yaml
model: {arch: resnet50, resize: 256, crop: 224}
cases: ../cases/domainnet.yaml
reset: segment
batch_size: 128
epochs: 15
learners: ../learners/ablation.yaml
published:
  title: CNG-SFDA, Tables 6 and 9
  columns: [from-real/clipart, from-real/painting, from-painting/clipart, from-clipart/sketch,
    from-sketch/painting, from-real/sketch, from-painting/real]
  rows:
    pseudo-labels: 58.5
    with-clean: 65.8
    with-compactness: 67.4
    with-diversity: 67.7
    with-instance: 69.7
    cng-sfda: 70.4
    unweighted: 69.2
    linear: 70.2
