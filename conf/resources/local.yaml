_target_: tokprep.runtime.Resources
workers: auto
connections: auto
scratch: null
