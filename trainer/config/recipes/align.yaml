epochs: 20
batch_size: 512
model:
  image: facebook/dinov2-small
  text: sentence-transformers/all-MiniLM-L6-v2
  freeze: both
  head: linear
  head_init: cca
  dim: 256
inputs:
  image_size: 154
  resize: squash
  augment: none
  max_tokens: 64
loss:
  name: unicl
optim:
  lr: 1.0e-3
