model:
  network: convolutional
  lr: 0.01
trainer:
  default_root_dir: runs/certified_convolutional
  max_epochs: 20
  callbacks:
    - class_path: lightning_lip.SpectralNormalization
      init_args: {types: Conv2d, conv: operator, exact: true}
    - class_path: lightning_lip.Orthogonalization
      init_args: {types: Linear}
    - class_path: lightning_lip.LipschitzMonitor
      init_args: {conv: operator, every_n_epochs: 10}
