# shellcheck shell=bash
# The machines of a lab, made of namespaces: a network, and nodes that each have a disk and a
# power switch. A lab sets HERE, NAME, DIR and PREFIX, and defines `routes` and `on_control`.

SYSTEM_PATH=/usr/sbin:/usr/bin:/sbin:/bin
PATH=$PATH:$SYSTEM_PATH
# The control plane is host 1, and node i is host 10+i.
if [[ ${FAMILY-} == 6 ]]; then
  HOSTS=fd77:: ON_LINK='/64 nodad'
else
  HOSTS=10.77.0. ON_LINK=/24
fi
export CONTROL_IP=${HOSTS}1

say() { echo "${0##*/}: $*" >&2; }
die() { say "$@"; exit 1; }

# wait_for SECONDS WHAT CMD...
wait_for() {
  local deadline=$((SECONDS + $1)) what=$2
  shift 2
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || die "timed out waiting for $what; logs are under $DIR"
    sleep 0.2
  done
}

# render TEMPLATE [KEY=VALUE...] replaces each @KEY@.
render() {
  local text pair
  text=$(<"$HERE/templates/$1")
  for pair in "${@:2}"; do text=${text//"@${pair%%=*}@"/"${pair#*=}"}; done
  printf '%s\n' "$text"
}

nodes() { seq -f 'node%g' "$(<"$DIR/node-count")"; }
node_ip() { echo "$HOSTS$((10 + ${1#node}))"; }
# Only a lab that has sourced virtual-node.sh makes such nodes.
is_virtual() { [[ -e $DIR/$1/nvme0.img ]]; }
need_lab() { [[ -f $DIR/node-count ]] || die "no lab is up in $DIR"; }
need_node() { [[ ${1-} =~ ^node[0-9]+$ && -d $DIR/$1 ]] || die "no such node: ${1-}"; }
need_running() { need_node "${1-}"; running "$1" || die "$1 is stopped"; }

# ---- cgroups ----------------------------------------------------------------
# The lab's subtree hangs below the cgroup of whoever ran `up`, so limits on the
# caller still hold. $DIR/cgroups has one "CONTROLLERS PATH" line per hierarchy.

cgroups_plan() {
  local controllers path mount
  while IFS=: read -r _ controllers path; do
    mount=/sys/fs/cgroup/${controllers#name=}
    if [[ $controllers && -d $mount ]]; then echo "$controllers $mount${path%/}/$NAME"; fi
  done </proc/self/cgroup
}

cgroups_make() {
  local controllers base group
  while read -r controllers base; do
    for group in "$base" "$base/$1"; do
      mkdir -p "$group"
      if [[ $controllers == *cpuset* ]]; then # a new cpuset is empty and admits nobody
        cat "$group/../cpuset.cpus" >"$group/cpuset.cpus"
        cat "$group/../cpuset.mems" >"$group/cpuset.mems"
      fi
    done
  done <"$DIR/cgroups"
}

cgroups_join() {
  local base
  while read -r _ base; do echo "$BASHPID" >"$base/$1/cgroup.procs"; done <"$DIR/cgroups"
}

cgroup_pids() {
  find "$(awk '$1 ~ /pids/ { print $2 }' "$DIR/cgroups")/$1" \
    -name cgroup.procs -exec cat {} + 2>/dev/null || true
}

# Kills the members of a group and removes it; fails while any is left.
cgroups_clear() {
  local pid base status=0
  for pid in $(cgroup_pids "$1"); do kill -KILL "$pid" 2>/dev/null || true; done
  while read -r _ base; do
    [[ ! -d $base/$1 ]] || find "$base/${1#.}" -depth -type d -delete || status=1
  done <"$DIR/cgroups"
  return "$status"
}

# ---- network ----------------------------------------------------------------
# One namespace holds a bridge, and each host has a veth to it. Nothing links
# any of them to the machine's own network.

switch() { ip -n "$NAME-switch" "$@"; }

# It follows from the IP address, so that neighbour caches outlive a reboot.
mac_for() { printf '02:77:00:00:00:%02x' "${1##*[.:]}"; }

# network_commands HOST ADDRESS prints a batch for `ip`.
network_commands() {
  echo "link set lo up"
  echo "address add $2$ON_LINK dev eth0"
  echo "link set eth0 up"
  routes "$1"
}

# plug HOST ADDRESS
plug() {
  local ns=$NAME-$1
  ip netns add "$ns"
  switch link add "$1" type veth peer name eth0 address "$(mac_for "$2")" netns "$ns"
  switch link set "$1" master br0 up
  network_commands "$@" | ip -n "$ns" -batch -
}

unplug() {
  switch link delete "$1" 2>/dev/null || true
  [[ ! -e /run/netns/$NAME-$1 ]] || ip netns delete "$NAME-$1"
}

# launch HOST LOG CMD... starts a daemon in a host's cgroup and network.
launch() {
  local network=$1
  ! is_virtual "$1" || network=switch
  (
    cgroups_join "$1"
    cd /
    exec setsid --fork nsenter --net="/run/netns/$NAME-$network" \
      env -i PATH="$PREFIX/bin:$SYSTEM_PATH" "${@:3}"
  ) </dev/null >>"$DIR/$1/log/$2.log" 2>&1
}

# ---- nodes ------------------------------------------------------------------

# Prints the pid, as the machine sees it, of the node's process 1.
init_pid() {
  local pid
  for pid in $(cgroup_pids "$1"); do
    if [[ $(cat "/proc/$pid/comm" 2>/dev/null) == node-init ]] &&
      grep -qsE '^NSpid:.*[[:space:]]1$' "/proc/$pid/status"; then
      echo "$pid"
      return
    fi
  done
  return 1
}

running() {
  if is_virtual "$1"; then [[ $(cgroup_pids "$1") ]]; else init_pid "$1" >/dev/null; fi
}

on_node() (
  command=(env -i PATH="/opt/lab/bin:/usr/local/bin:$SYSTEM_PATH" HOME=/root TERM="${TERM-dumb}" "${@:2}")
  if is_virtual "$1"; then
    on_virtual_node "$1" "${command[@]}"
    exit
  fi
  pid=$(init_pid "$1") || die "$1 is stopped"
  cgroups_join "$1"
  exec nsenter --target "$pid" --mount --uts --ipc --net --pid --cgroup "${command[@]}"
)

# make_machine NODE DISK_SIZE
make_machine() {
  local home=$DIR/$1
  mkdir -p "$home/conf/bin" "$home/log" "$home/root"
  truncate --size="$2" "$home/disk.img"
  mkfs.ext4 -q -m 0 -E lazy_journal_init=1 "$home/disk.img"
  cp "$DIR/cgroups" "$HERE/node-init" "$home/conf/"
}

power_on() {
  cgroups_make "$1"
  rm -f "$DIR/$1/log/booted"
  if is_virtual "$1"; then
    power_on_virtual_node "$1"
    return
  fi
  plug "$1" "$(node_ip "$1")"
  launch "$1" init unshare --mount --uts --ipc --cgroup --pid --fork --propagation private \
    "$DIR/$1/conf/node-init" boot "$1" "$DIR/$1" "$PREFIX"
  wait_for 30 "$1 to boot" test -e "$DIR/$1/log/booted"
}

# Prints the device number of the loop device that holds a node's disk, or "none".
disk_device() {
  local loop
  loop=$(losetup --associated "$DIR/$1/disk.img" --noheadings --output NAME)
  stat -c %r "$loop" 2>/dev/null || echo none
}

# Prints "PATH DEVICE_NUMBER UNDERLYING_DEVICE_NUMBER" for each attached loop device.
# The kubelet stacks a loop device directly on every raw block volume. losetup
# cannot show which device is under that one; LOOP_GET_STATUS64 can.
list_loops() {
  perl -e '
    for (glob "/sys/block/loop*/loop") {
      my $path = "/dev/" . (split "/")[3];
      my $status = "\0" x 232;
      open(my $loop, "<", $path) or next;
      ioctl($loop, 0x4C05, $status) or next;
      my ($filesystem, undef, $device) = unpack "Q3", $status;
      printf "%s %d %d\n", $path, (stat $loop)[6], $device || $filesystem;
    }'
}

# Detaches every loop device that rests, directly or not, on device $1.
release_loops_on() {
  local loop device under
  while read -r loop device under; do
    if [[ $under == "$1" ]]; then
      release_loops_on "$device"
      losetup --detach "$loop"
    fi
  done <<<"$(list_loops)"
}

# Loop devices belong to the kernel, not to a namespace: they outlive the node
# and pin its disk. Succeeds once the disk is free.
release_disk() {
  local device
  device=$(disk_device "$1")
  [[ $device != none ]] || return 0
  release_loops_on "$device"
  return 1
}

stop_node() {
  local pid
  switch link set "$1" nomaster 2>/dev/null || true # peers see silence, not resets
  if pid=$(init_pid "$1"); then
    # Abort the node's filesystem, or unmounting would flush what a power cut
    # loses. The check matters: early in boot the node's root is the machine's.
    if [[ $(stat -L -c %d "/proc/$pid/root") == "$(disk_device "$1")" ]]; then
      xfs_io -x -c shutdown "/proc/$pid/root" || true
    fi
    kill -KILL "$pid"
  fi
  wait_for 60 "the processes of $1 to end" cgroups_clear "$1"
  wait_for 60 "the disk of $1 to be released" release_disk "$1"
  unplug "$1"
}

# ---- the lab ----------------------------------------------------------------

# install_debian PACKAGE...
install_debian() {
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300)
  set -- busybox-static e2fsprogs iproute2 mount perl-base util-linux xfsprogs "$@"
  if [[ $(dpkg-query -Wf '${db:Status-Status}\n' "$@" 2>&1 | sort -u) != installed ]]; then
    "${apt[@]}" update
    "${apt[@]}" install -y --no-install-recommends "$@"
  fi
}

# install_conda PACKAGE...
install_conda() {
  local action=create
  [[ ! -d $PREFIX/conda-meta ]] || action=install
  micromamba "$action" -q -y -p "$PREFIX" -c conda-forge "$@"
}

# begin_lab NODE_COUNT
begin_lab() {
  [[ $1 =~ ^[1-9][0-9]?$ ]] || die "the number of nodes must be 1 to 99"
  [[ -d /sys/fs/cgroup/pids ]] || die "this machine does not use cgroup v1"
  [[ ! -e $DIR ]] || die "$DIR exists; run: ${0##*/} down"
  [[ ! -e /run/netns/$NAME-switch ]] || die "a lab named $NAME is already up"
  mkdir -p "$(dirname "$DIR")"
  mkdir -m 700 "$DIR"
  echo "$1" >"$DIR/node-count"
  cgroups_plan >"$DIR/cgroups"
  ip netns add "$NAME-switch"
  switch link add br0 up type bridge
}

down() {
  local node
  [[ -f $DIR/node-count ]] || return 0
  for node in $(nodes); do stop_node "$node"; done
  wait_for 60 "the control plane to end" cgroups_clear .
  unplug control
  unplug switch
  rm -rf --one-file-system "$DIR"
}

# The verbs that every lab has.
machine_verb() {
  local verb=$1
  shift
  case $verb in
    down) down ;;
    exec)
      need_lab
      (($# >= 2)) || die "usage: exec NODE|control CMD..."
      if [[ $1 == control ]]; then on_control "${@:2}"; else need_node "$1"; on_node "$@"; fi
      ;;
    root)
      need_running "$@"
      ! is_virtual "$1" || die "$1 is a virtual machine, whose root cannot be seen from here"
      echo "/proc/$(init_pid "$1")/root"
      ;;
    node-stop) need_node "$@"; stop_node "$1" ;;
    node-start)
      need_node "$@"
      ! running "$1" || die "$1 is already running"
      stop_node "$1" # clears the remains of a node that died by itself
      start_node "$1"
      ;;
    partition) need_running "$@"; switch link set "$1" nomaster ;;
    heal) need_running "$@"; switch link set "$1" master br0 ;;
    *) usage >&2; exit 2 ;;
  esac
}
