"""Read tokens back: `output` reads tokprep's outputs, `token_files` bare files, and `dataset` serves both to torch."""
