# What was left unset follows the recipe for going on from a grader: 64 px, batch 4, 3 epochs.
method: finetune
seed_everything: 0
folds: 0
seeds: 1
data:
  root:
  - /data/clinic
  labels: []
  ignore: []
  task: grade
  scale: null
  image_column: null
  grade_column: null
  patient_column: null
  visit_column: null
  eye_column: null
  split_column: null
  oedema_column: null
  gradable_column: null
  patient_pattern: null
  day_first: null
  grade_map: {}
  split_map: {}
  value_map: {}
  unrelated_patients: false
  test_root: []
  image_size: 64
  batch_size: 8
  val_fraction: 0.15
  test_fraction: 0.2
  train_fraction: 1.0
  resplit: false
  split_seed: null
  cache_dir: null
  num_workers: null
  quick_jpeg: false
  augment:
    mirror:
    - horizontal
    - vertical
    mirror_grades: null
    rotation: 180.0
    scale: 0.1
    brightness: 0.2
    contrast: 0.2
  reading:
  - folder: /data/clinic
    options: 7e18f93ec1be48e2
    layout: label table
    scale: international
    patients:
    - the table
    tables:
      labels.csv:
        image:
        - image
        grade:
        - grade
        patient:
        - patient
        eye:
        - eye
model:
  backbone: test_resnet
  weights: /data/finetune.ckpt
  learning_rate: 0.001
  weight_decay: 0.01
  pooling: max
  stride: 8
  frozen_stages: 0
  frozen_depthwise: false
  normalise_locally: true
  paint_lesions: false
  imitate_cameras: false
  oedema: null
  full_grades: true
  keep_last: true
  pixel_statistics: null
  hub_config: null
  sensitivity: null
trainer:
  max_epochs: 2
  precision: 32-true
  accelerator: cpu
  devices: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  enable_progress_bar: false
  enable_model_summary: false
