"""Active learning: `Review`, and the page that serves it."""
