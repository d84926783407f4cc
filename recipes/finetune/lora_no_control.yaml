model:
  learning_rate: 1.0e-2
  lora_rank: 8
trainer:
  default_root_dir: runs/finetune_lora_no_control
  max_steps: 60
  log_every_n_steps: 5
  enable_checkpointing: false
  callbacks:
    - class_path: lightning_lip.LipschitzMonitor
      init_args: {alert_growth: 1.25, panels: false}
