# For chest films with their reports, on a laptop. A study with a report is learnt from that alone.
#
#   unireco shard open-i open-i sets/open-i
#   unireco train --config chest --data sets/open-i --out runs/chest
#   unireco evaluate zero-shot runs/chest/model sets/open-i --min_positives 10
#
# docs/chest.md is the guide. On a few thousand studies CCA does the work: training the heads for longer gained nothing.
epochs: 1
batch_size: 64
model:
  image: facebook/dinov2-base  # on val, 1.5 points above dinov2-small in another hospital, and level in its own
  image_options: {num_hidden_layers: 7}  # of 12. The upper layers know photos, and score films worse.
  image_grid: 4  # films are aligned, so a place means something: the heart's edge, the lung bases
  grid_margin: 0.125  # the edges show arms, markers and the belly, which tell of the hospital and not the lungs
  text: sentence-transformers/all-MiniLM-L6-v2
  freeze: both
  head: linear
  dim: 128
  head_init: cca
  cca_image_ridge: 7  # for 12,288 features and a few thousand studies. Try less with many more studies.
  cca_text_ridge: 1
  cca_gap: 1
  cca_landmarks: 1024  # so that "effusion" and "no effusion" differ by more than the word "no"
inputs:
  image_size: 224
  resize: squash
  views: first
  augment: none
  prompt_share: 0  # labels beside Open-i's reports gained nothing, and without them the scores are zero-shot
loss:
  name: infonce
  tau: 0.1
optim:
  head_lr: 1.0e-5
