model:
  margin: 1.5
  temperature: 4
  lr: 0.01
trainer:
  default_root_dir: runs/certified_orthogonal
  max_epochs: 20
  callbacks:
    - class_path: lightning_lip.Orthogonalization
    - class_path: lightning_lip.LipschitzMonitor
      init_args: {example_input: [1, 784], every_n_epochs: 10}
