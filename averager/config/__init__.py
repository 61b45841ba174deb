"""Every setting and flag: its name, its default, its help and how its value is read."""
