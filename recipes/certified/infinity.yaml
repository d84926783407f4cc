model:
  p: inf
  margin: 0.25
  temperature: 50
  lr: 0.01
trainer:
  default_root_dir: runs/certified_infinity
  max_epochs: 20
  callbacks:
    - class_path: lightning_lip.OperatorNormCap
      init_args: {p: inf}
    - class_path: lightning_lip.LipschitzMonitor
      init_args: {every_n_epochs: 10}
