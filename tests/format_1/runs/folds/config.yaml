method: lbp_dense
seed_everything: 0
folds: 2
data:
  root:
  - /data/clinic
  labels: []
  image_column: null
  grade_column: null
  patient_column: null
  eye_column: null
  split_column: null
  grade_map: {}
  test_root: []
  task: grade
  image_size: 64
  batch_size: 8
  val_fraction: 0.15
  test_fraction: 0.2
  train_fraction: 0.9
  resplit: false
  split_seed: null
  cache_dir: null
  num_workers: null
  augment:
    mirror: []
    mirror_grades: null
    rotation: 180.0
    scale: 0.1
    brightness: 0.2
    contrast: 0.2
model:
  sensitivity: null
  reference: null
  extractor:
    match: true
    median: true
    clahe: true
    clip: 3.56
    unsharp: true
    sigma: 1.0
    amount: 0.8
    points: 8
    radii:
    - 2
    - 3
    - 5
    - 8
    thresholds:
    - 4.0
    - 10.0
    - 20.0
    - 35.0
  ridge: 30.0
  learning_rate: 0.01
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: 32-true
  fast_dev_run: false
  max_epochs: 5
  max_steps: -1
  overfit_batches: 0.0
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  inference_mode: true
  use_distributed_sampler: false
  detect_anomaly: false
  barebones: false
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  enable_autolog_hparams: true
