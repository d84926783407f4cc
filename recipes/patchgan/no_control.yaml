trainer:
  default_root_dir: runs/patchgan_no_control
  max_epochs: 5
  callbacks:
    - class_path: lightning_lip.LipschitzMonitor
      init_args: {include: critic}
