# DNN-MSO: CLAHE, histogram segmentation, Inception-ResNet-V2, sparse denoising autoencoder, Moth Search.
method: dnn_mso
trainer:
  max_epochs: 60
