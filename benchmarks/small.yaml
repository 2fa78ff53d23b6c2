# The model of the loss studies and the speed benchmarks: ResNet-18 at 128 px and MiniLM, whose upper layers train.
#
#   unireco train --config benchmarks/small.yaml --data sets/flickr8k --steps 312 --out runs/reco-0
#
# That scores a mean recall of about 32 on Flickr8k's test split, and takes 10 minutes on one core of a Xeon.
epochs: 5
batch_size: 64
model:
  image: resnet18.a1_in1k
  text: sentence-transformers/all-MiniLM-L6-v2
  head: linear
  head_init: random
  freeze: none
  dim: 512
  frozen_image_layers: 3
  frozen_text_layers: 4
  frozen_batch_norm: true  # in a short run, new statistics cost more than the training gains
inputs:
  image_size: 128
  augment: none
loss:
  name: reco
  lam: 0.3
optim:
  lr: 1.0e-4
  head_lr: 2.0e-3
