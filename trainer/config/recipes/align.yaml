# A quick, fixed recipe for a laptop: frozen DINOv2-small and MiniLM, joined by linear heads.
#
#   unireco shard flickr flickr8k sets/flickr8k
#   unireco train --config align --data sets/flickr8k --out runs/align
#
# That scores a mean recall of 59.3 on Flickr8k's test split, and 62.8 with `unireco evaluate retrieval --hubness`. It
# takes 4 minutes on two cores that have bf16, nearly all of them to encode 5,000 photos and their captions.
epochs: 10
batch_size: 64
model:
  image: facebook/dinov2-small
  text: sentence-transformers/all-MiniLM-L6-v2
  freeze: both  # so each picture and text is encoded once, and a later run takes seconds
  head: linear
  head_init: cca
  dim: 256
inputs:
  image_size: 154  # 11 × 11 patches, for Flickr8k's copy at 160 px. Larger photos may gain from 224, at twice the time.
  resize: squash
  augment: none
loss:
  name: sigmoid
  tau: 0.07
optim:
  head_lr: 3.0e-4
