"""A single controller, which drives workers that each have a rank."""
