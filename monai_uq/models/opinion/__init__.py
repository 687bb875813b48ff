"""The second opinion: small networks that have learnt from a cohort's own masks, and judge one mask at a time."""
