model:
  penalties:
    - class_path: lightning_lip.GradientPenalty
      init_args: {weight: 0.01, module: critic, form: zero_centered, at: real, reduce: sum, every_n_steps: 16, name: r1}
    - class_path: lightning_lip.PathLengthPenalty
      init_args: {weight: 2, module: generator.synthesis, every_n_steps: 4}
trainer:
  default_root_dir: runs/patchgan_regularized
  max_epochs: 5
  callbacks:
    - class_path: lightning_lip.LipschitzMonitor
      init_args: {include: critic}
