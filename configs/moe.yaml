# A mixture of experts: each token goes to 2 of the 8 MLPs in each block.
recipe: delayed
steps: 800
lr: 6e-4
val_every: 400
val_batches: 32
model:
  experts: 8
  top_k: 2
  hidden: 128
