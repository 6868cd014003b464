server {
  enabled          = true
  bootstrap_expect = 1
  # Short, so that a client without power is soon down.
  min_heartbeat_ttl = "2s"
  heartbeat_grace   = "5s"
}
