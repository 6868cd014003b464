image:
  repository: localhost/holdfast
  tag: dev
  # Such as sha256:..., which then decides in place of the tag.
  digest: ""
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
# Whether the controller allows privileged Pods in its namespace, if that has no Pod Security level
# yet. With auto it does so only in a namespace whose name begins with holdfast.
labelNamespace: auto
# A ResourceQuota for the system-* priorities, without which GKE admits no such Pod.
resourceQuota: true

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
  affinity: {}
  tolerations:
    - operator: Exists
  podLabels: {}
  podAnnotations: {}
  # The DaemonSet's. By default a tenth of the agents are replaced at a time.
  updateStrategy: {}
  ports: {http: 9809, peer: 9810}
  priorityClassName: system-node-critical
  # No memory limit: checking a large filesystem takes far more than the agent itself.
  resources:
    requests: {cpu: 10m, memory: 32Mi}

controller:
  replicas: 2
  certificateLifetime: 24h
  orphanGracePeriod: 10m
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
  # A constraint without a labelSelector selects the controller's Pods. With this one, a replica waits
  # for a drained node rather than join the other replica for good.
  topologySpreadConstraints:
    - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: DoNotSchedule}
  # A PodDisruptionBudget that lets one replica be evicted at a time.
  disruptionBudget: true
  podLabels: {}
  podAnnotations: {}
  # The Deployment's strategy. By default one replica is replaced at a time.
  updateStrategy: {}
  # The API server must reach http, for `kubectl holdfast`, and admission.
  ports: {http: 9809, peer: 9810, admission: 9443}
  # For an API server that cannot reach Pods' addresses.
  hostNetwork: false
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
  mountOptions: []
  annotations: {}

# For caches, and replicas that can rebuild: their volumes follow their Pods.
availabilityClass:
  create: true
  name: holdfast-availability
  isDefault: false
  reclaimPolicy: Delete
  parameters:
    failoverMode: availability
  mountOptions: []
  annotations: {}

# Further classes, with the keys of those above, and also volumeBindingMode and allowedTopologies.
extraStorageClasses: []
#  - name: holdfast-fast
#    parameters: {pool: fast, fsType: xfs}
#    mountOptions: [noatime]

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
  # Whether to deny a Pod whose claim does not exist yet. With auto, only a Pod that also has a claim
  # of Holdfast's is denied. With true, any is, which breaks tools that make the Pod first.
  denyMissingClaims: auto
  # New claims, but for ephemeral ones, then need holdfast.csi/accept-local-storage: "true".
  requireAcceptance: false

autoscaling:
  # Keep Karpenter and cluster-autoscaler from removing a node that holds data.
  protectNodes: true
  # The room that cluster-autoscaler may expect on a new node. By default it is that of the largest
  # pool when empty, so set it if a group can scale from zero. With 0, none is published.
  newNodeCapacity: ""

# Lets only Holdfast's own Pods reach the peer ports.
networkPolicy:
  enabled: false
  # NetworkPolicy peers that may reach these ports; anyone, if empty. Both must include the API server.
  httpFrom: []
  admissionFrom: []

monitoring:
  # These two need the Prometheus operator's CRDs.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # On all three, for the selectors of your Prometheus and Grafana.
  labels: {}
