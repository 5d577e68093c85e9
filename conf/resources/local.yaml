_target_: tokprep.runtime.Resources
workers: auto
scratch: null
