"""The audit of a cohort's masks: training a second opinion on them, and ranking them by suspicion."""
