variable "binary" {
  default = "/usr/local/bin/holdfast"
}

variable "replicas" {
  description = "With one, nothing fails over while its client is down"
  default     = 2
}

variable "purge_disconnected" {
  description = "Needs the policy to grant node write; see docs/nomad.md"
  default     = false
}

job "holdfast-controller" {
  namespace = "holdfast"
  node_pool = "all"
  priority  = 90

  constraint {
    distinct_hosts = true
  }

  update {
    min_healthy_time = "1s"
  }

  group "controller" {
    count = var.replicas

    network {
      port "peer" {}
    }

    restart {
      mode  = "delay"
      delay = "2s"
    }

    service {
      name     = "holdfast-controller"
      provider = "nomad"
      port     = "peer"
    }

    task "controller" {
      driver = "raw_exec"

      config {
        command = var.binary
        args = [
          "controller",
          "--orchestrator=nomad",
          "--peer-address=${NOMAD_ADDR_peer}",
          "--purge-disconnected=${var.purge_disconnected}",
        ]
      }

      csi_plugin {
        id   = "holdfast"
        type = "controller"
      }

      identity {
        env = true
      }

      resources {
        cpu    = 100
        memory = 256
      }
    }
  }
}
