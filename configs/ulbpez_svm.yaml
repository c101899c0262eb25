# ULBPEZ: zero-encoded uniform local binary patterns, for an SVM.
method: ulbpez_svm
model:
  kernel: linear  # Or polynomial, or rbf.
  encode: true  # false gives the paper's baseline, plain uniform LBP.
data:
  augment:
    mirror_grades: null  # The paper also tries [1, 2, 3, 4].
trainer:
  max_epochs: 1
