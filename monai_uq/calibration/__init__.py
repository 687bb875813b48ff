"""What labelled cases say about a model's probabilities and sizes."""
