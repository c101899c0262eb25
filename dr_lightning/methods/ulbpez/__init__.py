"""ULBPEZ with its CNN and its SVM, and dense LBP, which shares their enhancement."""
