"""Reports. Each is one HTML file that works offline, and contains no EXIF or absolute path."""
