client {
  enabled                = true
  servers                = ["@SERVER@"]
  network_interface      = "eth0"
  cpu_total_compute      = 4000
  host_volume_plugin_dir = "/usr/local/bin"

  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist"     = "raw_exec,exec"
  }

  # The default would copy all of /usr for every task.
  chroot_env {
    "/usr/bin/busybox" = "/bin/sh"
  }
}

plugin "raw_exec" {
  config {
    enabled = true
  }
}
