# What you left unset followed from this rule, for N graded images:
#   GPU:    convnext_tiny.fb_in22k_ft_in1k, rate 2e-4, 512 px, batch 16, 600 / sqrt(N) epochs, within 8 to 30
#   CPU:    resnet18.tv_in1k, rate 7e-4, 512 px, batch 4, 180 / sqrt(N) epochs, within 3 to 30
#     Both end at stride 16, pool by the maximum, and train with imitated cameras and, from 384 px, painted lesions.
#   Photographs under 300 px: the whole convnext_tiny, rate 2e-4, 224 px, batch 16, 360 / sqrt(N) epochs, within 3 to 30,
#     with 2 stages and the depthwise filters frozen
#   Sample: resnet18.tv_in1k, 160 px, batch 16, 6 epochs
#   A network that you name is fine-tuned whole and plainly; on a CPU with batch 8, for 300 / sqrt(N) epochs. Its rate is
#     3e-4 if it has batch normalisation, 3e-5 if it has attention, and else 1e-4.
#   Precision: bfloat16 where it is native, else float16 on a GPU and float32 on a CPU.
method: finetune
seed_everything: 0
folds: 0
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
  train_fraction: 1.0
  resplit: false
  split_seed: null
  cache_dir: null
  num_workers: null
  augment:
    mirror:
    - horizontal
    - vertical
    mirror_grades: null
    rotation: 180.0
    scale: 0.1
    brightness: 0.2
    contrast: 0.2
model:
  sensitivity: null
  backbone: test_resnet
  weights: random
  learning_rate: 0.003
  weight_decay: 0.01
  pooling: null
  stride: 8
  frozen_stages: null
  frozen_depthwise: null
  normalise_locally: true
  paint_lesions: true
  imitate_cameras: true
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: bf16-mixed
  fast_dev_run: false
  max_epochs: 2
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
