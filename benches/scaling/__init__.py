"""Time and peak memory of commands on large inputs. These scripts need Unix."""
