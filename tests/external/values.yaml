pools:
  # It has reflinks, so that its snapshots and clones share blocks.
  xfs: {location: "file:/srv/xfs/holdfast"}
autoscaling:
  # The capacity spec allows no CSIStorageCapacity but those of real nodes.
  newNodeCapacity: 0
extraStorageClasses:
  - {name: ext4-on-xfs, parameters: {pool: xfs}}
  # XFS grows while it is mounted even where the lab lacks CAP_SYS_RESOURCE.
  - {name: xfs-on-xfs, parameters: {pool: xfs, csi.storage.k8s.io/fstype: xfs}}
  # The specs that modify many volumes start no Pod.
  - {name: immediate, volumeBindingMode: Immediate, parameters: {pool: xfs}}
  - {name: availability, parameters: {pool: xfs, csi.storage.k8s.io/fstype: xfs, failoverMode: availability}}
