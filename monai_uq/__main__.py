"""``python -m monai_uq``, which is how torchrun starts the command."""

from monai_uq.cli import main

main()
