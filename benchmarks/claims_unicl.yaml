# UniCL's claim, for `benchmarks.claims`: encoders that have never been aligned, and heads from scratch.
steps: 470  # ten passes over 3,000 pictures
batch_size: 64
keep: last
model:
  image: facebook/dinov2-small
  text: sentence-transformers/all-MiniLM-L6-v2
  freeze: both
  head: linear
  head_init: random  # CCA would do the loss's work
  dim: 256
inputs:
  image_size: 112
  resize: squash
  augment: none
loss:
  name: unicl
optim:
  head_lr: 1.0e-3
val:
  every: 0
