model:
  lr: 0.01
  width: 256
  sorts: true
trainer:
  default_root_dir: runs/wasserstein_orthogonalization
  max_epochs: 3
  callbacks:
    - class_path: lightning_lip.Orthogonalization
    - class_path: lightning_lip.LipschitzMonitor
      init_args: {module: critic, example_input: [1, 64]}
