# The virtual node's own pool is on its NVMe disks. It is too slow to run a controller as well.
controller:
  certificateLifetime: 24h
  orphanGracePeriod: 10m
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: kubernetes.io/hostname, operator: NotIn, values: [node3, node4]}]
mountRecovery:
  gracePeriod: 2m
nodeGroups:
  - name: nvme
    nodeSelector: {kubernetes.io/hostname: node3}
    pools:
      default:
        location: lvm:nvme
        disks: {path: /dev/nvme*n1, minSize: 1Gi}
