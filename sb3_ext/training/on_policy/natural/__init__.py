"""What ACKTR adds to the shared collector: statistics passes on both back ends, its two update rules, and its critic."""
