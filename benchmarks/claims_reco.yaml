# ReCo's claim, for `benchmarks.claims`: the top image layer trains, and the measure is retrieval precision.
epochs: 6
batch_size: 64
keep: last
model:
  image: facebook/dinov2-small
  image_options: {num_hidden_layers: 6}  # of 12. The upper layers score films worse.
  image_grid: 2
  frozen_image_layers: 5
  text: sentence-transformers/all-MiniLM-L6-v2
  freeze: text
  head: linear
  head_init: random  # CCA would do the loss's work
  dim: 128
inputs:
  image_size: 112
  resize: squash
  views: first
  augment: none  # so that the lower layers run once
  prompt_share: 0  # reports alone
loss:
  name: infonce
optim:
  lr: 3.0e-4
  head_lr: 2.0e-3
val:
  metric: open-i/val/mean_precision
  every: 0
  classes: [Cardiomegaly, Pleural Effusion, Pulmonary Atelectasis, Opacity]
