# The models that `auto` starts from, in the order in which it tries them. --starts adds your own before these.
#
# keys:      Training keys. They lie over those of `recipe`, or of the recipe align if they name no model.init.
# needs:     gpu, or grey pictures such as X-rays.
# optional:  It is tried only if that takes little of the time.
- name: SigLIP 2 base
  keys:
    model.init: google/siglip2-base-patch16-224

- name: DINOv2-small in a grid, with MiniLM
  recipe: chest
  needs: grey
  keys:
    model.image: facebook/dinov2-small
    model.cca_image_ridge: 10

- name: DINOv2-base in a grid, with MiniLM
  recipe: chest
  needs: grey
  optional: true

- name: DINOv2-small with MiniLM
  keys:
    inputs.image_size: 224

- name: DINOv2-base with MiniLM
  optional: true
  keys:
    model.image: facebook/dinov2-base
    inputs.image_size: 224

- name: SigLIP 2 so400m
  needs: gpu
  optional: true
  keys:
    model.init: google/siglip2-so400m-patch14-224

- name: DINOv2-large with MPNet
  needs: gpu
  optional: true
  keys:
    model.image: facebook/dinov2-large
    model.text: sentence-transformers/all-mpnet-base-v2
    inputs.image_size: 224
