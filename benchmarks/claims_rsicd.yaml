# For `benchmarks.claims`: SigLIP 2's heads, trained as in the first trials of the recipe auto.
epochs: 10
batch_size: 256
keep: last
model:
  init: google/siglip2-base-patch16-224
  freeze: both
inputs:
  augment: none
loss:
  name: infonce
optim:
  head_lr: 3.0e-4
val:
  every: 0
