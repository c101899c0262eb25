"""DNN-MSO, and the Moth Search that tunes it."""
