"""Every use of stack frames, and of private names of MONAI, Ignite, torch and nnU-Net. tests/upstream pins each."""
