"""Services that the driver reports to: TensorBoard, Weights & Biases, and a webhook."""
