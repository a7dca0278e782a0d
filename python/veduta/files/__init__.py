"""File system access: atomic writes, locks, photo discovery and change tracking."""
