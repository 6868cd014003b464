server {
  enabled          = true
  bootstrap_expect = 1
  # Short, so that a client without power is soon down.
  min_heartbeat_ttl = "2s"
  heartbeat_grace   = "5s"
}

# Only the API, so that the clients need no certificates.
tls {
  http      = true
  ca_file   = "@HOME@/ca.pem"
  cert_file = "@HOME@/api.pem"
  key_file  = "@HOME@/api.key"
}
