type         = "host"
name         = "scratch"
plugin_id    = "holdfast"
capacity_min = "64MiB"
capacity_max = "10GiB"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}

parameters {
  # The user nobody, as whom exec tasks run.
  uid = "65534"
}
