# @package transform.domains
_target_: tokprep.transforms.Domains
path: ???  # a file or URL, or a list of them, with a blocked domain on each line
field: url  # it has to be in source.keep
sources: null  # in a mix, the entries to which it applies
