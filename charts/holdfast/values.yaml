image:
  repository: localhost/holdfast
  tag: dev
  # A digest, such as sha256:..., takes precedence over the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # List the names of the Secrets that are needed to pull the image.
  pullSecrets: []

# This is kubelet's root directory on the nodes. If it is a symbolic link, give its target.
kubeletDir: /var/lib/kubelet
# In this directory, each node records which pools it has.
stateDir: /var/lib/holdfast-node
# I/O limits are set on this cgroup v2 directory, which must contain all Pods. If kubelet uses the
# cgroupfs driver, set it to /sys/fs/cgroup/kubepods.
ioCgroup: /sys/fs/cgroup/kubepods.slice
logLevel: info
# With true, the controller labels its namespace to allow privileged Pods, unless the namespace already
# has a Pod Security level. With auto, it does so only if the namespace's name begins with holdfast,
# and never on OpenShift.
labelNamespace: auto
# This creates a ResourceQuota for the system-* priority classes. GKE admits no such Pod without one.
resourceQuota: true

# Every node gets these pools. They take the keys of the config file (see docs/command-line.md).
# Set a pool to null to leave it out.
pools:
  default:
    location: file:/var/lib/holdfast
    # Volumes leave this much free. If kubelet uses the same disk, it evicts Pods below 15%.
    reserve: 20%

# A group gives some nodes further pools. A node belongs to the first group that selects it. A group's
# pool replaces the pool of the same name above, and null leaves that pool out.
nodeGroups: []
#  - name: nvme
#    nodeSelector: {disk: nvme}
#    pools:
#      fast:
#        location: lvm:fast
#        disks: {path: /dev/nvme*n1, minSize: 500Gi}

node:
  # Agents run only on the nodes that match this selector, whatever their group.
  nodeSelector: {}
  affinity: {}
  tolerations:
    - operator: Exists
  podLabels: {}
  podAnnotations: {}
  # This is the DaemonSet's update strategy. By default, a tenth of the agents are replaced at a time.
  updateStrategy: {}
  ports: {http: 9809, peer: 9810}
  priorityClassName: system-node-critical
  # There is no memory limit, because checking a large filesystem needs far more than the agent does.
  resources:
    requests: {cpu: 10m, memory: 32Mi}

controller:
  replicas: 2
  # Certificates of the peer link are valid for this long, and are renewed after a third of it.
  certificateLifetime: 24h
  # A volume that was reserved but never got a PV is quarantined after this long.
  orphanGracePeriod: 10m
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
  # A constraint without a labelSelector selects the controller's Pods. With the default, a
  # replica waits for its drained node, so that both replicas do not end up on one node for good.
  topologySpreadConstraints:
    - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: DoNotSchedule}
  # This creates a PodDisruptionBudget that lets one replica be evicted at a time.
  disruptionBudget: true
  podLabels: {}
  podAnnotations: {}
  # This is the Deployment's strategy. By default, one replica is replaced at a time.
  updateStrategy: {}
  # The API server must be able to reach the admission port, and the http port for `kubectl holdfast`.
  ports: {http: 9809, peer: 9810, admission: 9443}
  # Set this to true if the API server cannot reach the addresses of Pods.
  hostNetwork: false
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 20m, memory: 64Mi}

# This class provides durability volumes, which stay on their node until you move them.
storageClass:
  create: true
  name: holdfast
  isDefault: false
  # Kubernetes does not let reclaimPolicy or parameters change later. Add another class instead.
  reclaimPolicy: Delete
  parameters: {}
  mountOptions: []
  annotations: {}

# This class provides availability volumes, which follow their Pods and restart empty if their node
# is lost. Use it for caches, and for replicas that can rebuild their data.
availabilityClass:
  create: true
  name: holdfast-availability
  isDefault: false
  reclaimPolicy: Delete
  parameters:
    failoverMode: availability
  mountOptions: []
  annotations: {}

# Each further class takes the same keys as those above, and also volumeBindingMode and allowedTopologies.
extraStorageClasses: []
#  - name: holdfast-fast
#    parameters: {pool: fast, fsType: xfs}
#    mountOptions: [noatime]

# These limit what moves may cost each node (see docs/moves.md).
moves:
  # All copies between nodes together send at most this much a second, and receive as much.
  bandwidth: unlimited
  # A node is the source or the target of at most this many moves at a time.
  atOnce: 2
  # A drain waits at most this long for a Pod's volumes to be copied. With 0, it never waits.
  maxDrainDelay: 1h

# Each entry names a restic repository for backups (see docs/backups.md).
backupRepositories: {}
#  default:
#    # This Secret, in Holdfast's namespace, has RESTIC_PASSWORD and the AWS_* keys.
#    secretName: holdfast-backups
#    # Without this, the Secret has RESTIC_REPOSITORY.
#    location: s3:https://s3.example.com/BUCKET/PREFIX
#    bandwidth: unlimited

# The agents clean up mounts that kubelet has forgotten (see docs/doctor.md).
mountRecovery:
  # With false, the agents only report such mounts.
  enabled: true
  # A mount is cleaned up only after no Pod on the node has needed its volume for this long.
  gracePeriod: 2m
  # The agents also clean up the volumes of these CSI drivers, through the drivers' own sockets.
  drivers: []

# The admission webhook steers Pods to the nodes that have their volumes. Data is safe without it.
admission:
  enabled: true
  # This applies to a Pod whose claim does not exist yet. With auto, the Pod is denied only if it also
  # has a Holdfast claim. With true, it is always denied, which breaks tools that create the Pod first.
  # With false, it is never denied.
  denyMissingClaims: auto
  # With true, a new claim in one of Holdfast's classes needs the annotation
  # holdfast.csi/accept-local-storage: "true". Ephemeral volumes are exempt.
  requireAcceptance: false

autoscaling:
  # This keeps Karpenter and cluster-autoscaler from scaling down a node that holds data.
  protectNodes: true
  # Cluster-autoscaler expects this capacity on a new node. The default is the capacity of the largest
  # pool when empty, so set a value if a group can scale from zero. With 0, no capacity is advertised.
  newNodeCapacity: ""

# The NetworkPolicy lets only Holdfast's own Pods reach the peer ports. With controller.hostNetwork,
# it leaves those ports open, because the controller then has no Pod address to select.
networkPolicy:
  enabled: false
  # These list the NetworkPolicy peers that may reach the http and admission ports. An empty list
  # allows anyone. Any other list must include the API server.
  httpFrom: []
  admissionFrom: []

monitoring:
  # podMonitor and alerts need the Prometheus operator's CRDs.
  podMonitor: false
  alerts: false
  # This creates a ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # These labels go on all three objects, so that your Prometheus and Grafana can select them.
  labels: {}
