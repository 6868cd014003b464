# It follows its task, and restarts empty if its client is lost.
type         = "csi"
id           = "cache"
name         = "cache"
plugin_id    = "holdfast"
capacity_min = "64MiB"
capacity_max = "10GiB"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}

mount_options {
  fs_type = "ext4"
}

parameters {
  failoverMode = "availability"
  uid          = "65534"
}
