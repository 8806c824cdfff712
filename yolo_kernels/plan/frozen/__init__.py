"""Plans whose weights never change. `freeze` runs on them."""
