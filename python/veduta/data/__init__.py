"""Label files and masks, the dataset scan, duplicates, shortcuts and grouped splits."""
