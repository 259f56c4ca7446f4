recipe:
  name: delayed
  high_precision: []
  recompute_weight: null
  cache_weight: false
  fp8_all_gather: false
  fast_accum:
  - forward
  formats: hybrid
  margin: 1
  history_length: 16
  amax_rule: max
  guard: true
  guard_window: 16.0
backend: auto
steps: 40
out: null
resume: false
seed: 0
batch_size: 4
lr: 0.02
val_every: 100
val_batches: 2
sample_bytes: 2
health_every: 0
include: null
exclude: null
overrides: null
fuse: false
compile: false
precision: auto
accelerator: auto
devices: 1
nodes: 1
strategy: auto
model:
  width: 8
  depth: 1
  heads: 2
  hidden: 16
  context: 32
data:
  path: null
