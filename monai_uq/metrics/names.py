"""Which scores depend on what, for those who compare runs."""

# A temperature changes these. A run that has one also gives each without it, as "untempered_NAME".
TEMPERED_SCORES = ("error_auroc", "brier", "nll", "ece", "filtered_dice_score")
