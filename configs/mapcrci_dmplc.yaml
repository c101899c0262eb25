# MAPCRCI-DMPLC: MAP filter, Camargo region of interest, concordance texture and HSV colour, swish perceptron.
method: mapcrci_dmplc
trainer:
  max_epochs: 100
