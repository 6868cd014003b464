image:
  repository: localhost/holdfast
  tag: dev
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Kubelet's root directory on the nodes. If it is a symbolic link, give its target.
kubeletDir: /var/lib/kubelet
# Where each node remembers its pools.
stateDir: /var/lib/holdfast-node
# The cgroup v2 directory above the Pods, on which I/O limits are set. With kubelet's cgroupfs
# driver it is /sys/fs/cgroup/kubepods.
ioCgroup: /sys/fs/cgroup/kubepods.slice
logLevel: info

# The pools of every node, with the keys of the config file. Set one to null to go without it.
pools:
  default:
    location: file:/var/lib/holdfast
    # More than the 15% at which kubelet starts to evict Pods, if this is also its disk.
    reserve: 20%

# Nodes that have further pools. A node belongs to the first group that selects it. A group's
# pool replaces one of the same name above, and null leaves that out.
nodeGroups: []
#  - name: nvme
#    nodeSelector: {disk: nvme}
#    pools:
#      fast:
#        location: lvm:fast
#        disks: {path: /dev/nvme*n1, minSize: 500Gi}

node:
  # Agents run only on these nodes, whatever their group.
  nodeSelector: {}
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical
  # No memory limit: checking a large filesystem takes far more than the agent itself.
  resources:
    requests: {cpu: 10m, memory: 32Mi}

controller:
  replicas: 2
  certificateLifetime: 24h
  orphanGracePeriod: 10m
  nodeSelector: {}
  tolerations: []
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 20m, memory: 64Mi}

storageClass:
  create: true
  name: holdfast
  isDefault: false
  # Kubernetes lets neither of these change later; add another class for that.
  reclaimPolicy: Delete
  parameters: {}

# For caches, and replicas that can rebuild: their volumes follow their Pods.
availabilityClass:
  create: true
  name: holdfast-availability
  isDefault: false
  reclaimPolicy: Delete
  parameters:
    failoverMode: availability

# Cleaning up the mounts that kubelet has forgotten.
mountRecovery:
  # If not, they are only reported.
  enabled: true
  # How long no Pod on the node must have wanted the volume.
  gracePeriod: 2m
  # Other CSI drivers whose volumes to clean up, through their own sockets.
  drivers: []

# The webhook that places Pods with their volumes. Data is safe without it.
admission:
  enabled: true
  # It applies to every driver's claims. Turn it off if your tools make a Pod before its claim.
  denyMissingClaims: true
  # New claims, but for ephemeral ones, then need holdfast.csi/accept-local-storage: "true".
  requireAcceptance: false

monitoring:
  # These two need the Prometheus operator's CRDs.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # On all three, for the selectors of your Prometheus and Grafana.
  labels: {}
