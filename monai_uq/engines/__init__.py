"""The evaluator that takes a batch of cases through a bundle."""
