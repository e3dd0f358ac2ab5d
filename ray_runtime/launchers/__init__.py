"""One launcher for each mode: how actors start and end, and what carries packets where no link does."""
