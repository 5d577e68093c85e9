"""An output folder: its manifest, index, plan, journals and locks, and how files get there safely."""
