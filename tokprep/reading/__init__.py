"""Reading token files back: outputs of tokprep, and files from elsewhere."""
