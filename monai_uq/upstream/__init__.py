"""Every use of stack frames, and of others' private names and untyped values. tests/upstream pins the names."""
