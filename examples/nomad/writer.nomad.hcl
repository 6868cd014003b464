# A job, named after its volume, that notes each of its starts there.

variable "volume" {}

variable "type" {
  default = "csi"
}

job "writer" {
  id   = var.volume
  name = var.volume

  update {
    min_healthy_time = "1s"
  }

  group "writer" {
    # A client that is cut off stops the task, before a successor starts elsewhere.
    disconnect {
      stop_on_client_after = "5s"
    }

    volume "data" {
      type            = var.type
      source          = var.volume
      access_mode     = "single-node-writer"
      attachment_mode = "file-system"
    }

    task "writer" {
      driver = "exec"

      config {
        command = "/bin/sh"
        args    = ["-c", "trap exit TERM; date >>/data/starts; while sleep 1; do :; done"]
      }

      volume_mount {
        volume      = "data"
        destination = "/data"
      }
    }
  }
}
