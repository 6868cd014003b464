# It stays on its client, and its task waits for that client.
type         = "csi"
id           = "database"
name         = "database"
plugin_id    = "holdfast"
capacity_min = "512MiB"
capacity_max = "10GiB"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}

# Without this block, Nomad cannot grow a volume that is in use.
mount_options {
  fs_type = "xfs"
}

parameters {
  uid = "65534"
}
