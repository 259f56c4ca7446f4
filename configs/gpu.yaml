# 0.8 billion parameters at 16,384 tokens a step, for an 80 GB GPU.
# The built-in text is far too short for it: add data.path=FILE.
recipe: delayed
steps: 1000
batch_size: 8
lr: 3e-4
val_every: 500
fuse: true
compile: true
accelerator: cuda
precision: bf16-mixed
model:
  width: 2048
  depth: 16
  heads: 16
  hidden: 5632
  context: 2048
