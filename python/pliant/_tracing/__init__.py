"""What a function handles while it is traced: symbolic arrays, their operands, and trees."""
