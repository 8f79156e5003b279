//! Layers, data, training and prediction for convolutional networks.
