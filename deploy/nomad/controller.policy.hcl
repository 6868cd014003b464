namespace "holdfast" {
  # To tell an agent's client from its allocation, and to write the volume that prompts Nomad
  # to release claims.
  capabilities = ["list-jobs", "read-job", "csi-list-volume", "csi-read-volume", "csi-write-volume"]

  variables {
    path "holdfast/*" {
      capabilities = ["list", "read", "write", "destroy"]
    }
  }
}

# To see who has claimed a volume, and in which datacenters a standby is of use to that job.
namespace "*" {
  capabilities = ["list-jobs", "csi-list-volume", "csi-read-volume"]
}

node {
  policy = "read"
}

plugin {
  policy = "read"
}
