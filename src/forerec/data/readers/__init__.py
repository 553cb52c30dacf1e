"""From files, frames and requests to checked cells: formats, separators and the spellings of values."""
