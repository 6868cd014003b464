# The agent, on every client. It reads its pools from /etc/holdfast/config.toml, if there is one.

variable "binary" {
  default = "/usr/local/bin/holdfast"
}

variable "data_dir" {
  description = "The data_dir of the Nomad clients"
  default     = "/opt/nomad/data"
}

variable "memory" {
  description = "In MB. Each backup or restore that runs needs up to 256 more"
  default     = 512
}

job "holdfast-node" {
  type      = "system"
  namespace = "holdfast"
  node_pool = "all"
  priority  = 90

  group "node" {
    network {
      port "peer" {}
    }

    restart {
      mode  = "delay"
      delay = "2s"
    }

    service {
      name     = "holdfast-node"
      provider = "nomad"
      port     = "peer"
    }

    task "node" {
      driver       = "raw_exec"
      kill_timeout = "15s"

      config {
        command = var.binary
        args = [
          "node",
          "--orchestrator=nomad",
          "--node-id=${node.unique.name}",
          "--peer-address=${NOMAD_ADDR_peer}",
        ]
      }

      csi_plugin {
        id                     = "holdfast"
        type                   = "node"
        stage_publish_base_dir = "${var.data_dir}/client/csi/node/holdfast"
        health_timeout         = "5m"
      }

      # For Nomad's API.
      identity {
        env = true
      }

      # For the controller, which gives this client a certificate in return.
      identity {
        name = "holdfast"
        aud  = ["holdfast.csi"]
        file = true
        ttl  = "1h"
      }

      resources {
        cpu    = 100
        memory = var.memory
      }
    }
  }
}
