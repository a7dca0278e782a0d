"""CSV parsing, and the output tables that users may edit."""
