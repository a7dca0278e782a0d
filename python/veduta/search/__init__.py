"""Similar-scene search."""
