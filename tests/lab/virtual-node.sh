# shellcheck shell=bash
# A node that is a QEMU machine on the lab's network. It has what the others cannot: its own kernel,
# systemd, udev, cgroup v2, device-mapper, and two blank NVMe disks.

# make_virtual NODE turns a node that has never booted into one.
make_virtual() {
  local home=$DIR/$1
  truncate --size=2G "$home"/nvme{0,1}.img
  cp "$HERE/virtual-init" "$home/conf/"
  sed -i 's/^cgroupDriver: .*/cgroupDriver: systemd/' "$home/conf/kubelet.yaml"
  render containerd-systemd.toml >>"$home/conf/containerd.toml"
}

power_on_virtual_node() {
  local home=$DIR/$1 ip disk devices
  ip=$(node_ip "$1")
  switch tuntap add "$1" mode tap
  switch link set "$1" master br0 up
  network_commands "$1" "$ip" >"$home/conf/network"
  devices="-netdev tap,id=lab,ifname=$1,script=no,downscript=no"
  devices+=" -device virtio-net-pci,netdev=lab,romfile=,mac=$(mac_for "$ip") -device virtio-rng-pci"
  for disk in nvme0 nvme1; do
    devices+=" -drive file=$disk.img,format=raw,if=none,id=$disk,cache=unsafe,discard=unmap"
    devices+=" -device nvme,drive=$disk,serial=$disk"
  done
  launch "$1" vm-run env --chdir="$home" TMPDIR="$home" HOME="$HOME" \
    ${VM_RUN_HOME:+"VM_RUN_HOME=$VM_RUN_HOME"} ${XDG_CACHE_HOME:+"XDG_CACHE_HOME=$XDG_CACHE_HOME"} \
    VM_RUN_DEVICES="$devices" VM_RUN_CPUS=2 VM_RUN_MEMORY=3072 VM_RUN_CONSOLE="$home/log/console.log" \
    "$HERE/vm-run" --disk disk.img --timeout 86400 --init -- "$home/conf/virtual-init" "$1" "$home" "$PREFIX"
  wait_for 300 "$1 to boot" on_node "$1" true </dev/null
}

# on_virtual_node NODE CMD...
on_virtual_node() {
  local words=("${@:2}")
  # The client says on every call that it does not check the key of the host.
  on_control dbclient -y -y -i "$PKI/ssh.key" "root@$(node_ip "$1")" "${words[*]@Q}" \
    2> >(grep -v -e '^$' -e 'skipping hostkey check' >&2)
}
