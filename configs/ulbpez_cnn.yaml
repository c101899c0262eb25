# ULBPEZ: zero-encoded uniform local binary patterns, as an image for a small CNN.
method: ulbpez_cnn
data:
  augment:
    mirror_grades: null  # The paper also tries [1, 2, 3, 4].
trainer:
  max_epochs: 20
