name                 = "@NAME@"
bind_addr            = "@IP@"
data_dir             = "@DATA@"
disable_update_check = true

acl {
  enabled = true
}

consul {
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}
