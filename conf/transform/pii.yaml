# @package transform.pii
_target_: tokprep.transforms.Pii
emails: true
ips: true  # public IPv4 addresses
sources: null  # in a mix, the entries to which it applies
